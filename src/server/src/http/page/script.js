// @ts-check
// Anyone can send a report, so every value is inserted as a text node, and never parsed as markup.

/**
 * @typedef {{name: string, mac: string, state: string, detail: string, domain: string,
 *   role: string, last_heard: ?string, percent: ?number, needs_attention: boolean,
 *   command: ?string, expires: ?string}} Row
 * @typedef {{cluster: string, now: string, problems: string[], machines: Row[]}} Overview
 * @typedef {{fingerprint: string, address: string, reason: string, command: ?string}} Key
 * @typedef {Row & {admission: ?string, key: ?Key, pending_keys: Key[], log: string[],
 *   certificates: {subject: string, not_after: string, current: boolean}[],
 *   events: {time: string, text: string, times: number}[],
 *   hardware: ?{system: string, disks: string[], ports: string[], missing: string[], tpm_ek_sha256: ?string}
 * }} Details
 * @typedef {Node | string | null | undefined | false} Child
 */

/** The order in which states are listed. Machines that need attention come before all others. */
const STATES = ["failed", "pending", "installing", "installed", "expected", "imported", "enrolled", "unknown", "retired"];
const PAGE_ROWS = 1000;
const POLL_MS = 1000;
const DEADLINE_MS = 10000;

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
const filter = /** @type {HTMLInputElement} */ (byId("filter"));
const dialog = /** @type {HTMLDialogElement} */ (byId("details"));

/** @type {Overview} */
let overview = { cluster: "", now: "", problems: [], machines: [] };
let onlyState = "";
let rowLimit = PAGE_ROWS;
/** @type {Map<string, HTMLElement>} */
let rowsByMac = new Map();
/** @type {WeakMap<Element, string>} */
const drawn = new WeakMap();

/**
 * @param {string} tag
 * @param {Record<string, unknown>} properties
 * @param {Child[]} children
 */
function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flatMap((child) => child || []));
  return element;
}

/**
 * Redraws only when `facts` have changed, so that the focus and any selection survive each poll.
 * @param {Element} element
 * @param {unknown} facts
 * @param {() => Child[]} children
 */
function draw(element, facts, children) {
  const snapshot = JSON.stringify(facts);
  if (drawn.get(element) === snapshot) return;
  drawn.set(element, snapshot);
  element.replaceChildren(...children().flatMap((child) => child || []));
}

/** @param {string} time */
function distanceFromNow(time) {
  const seconds = Math.abs(Date.parse(overview.now) - Date.parse(time)) / 1000;
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`;
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

/** @param {?string} time */
const heard = (time) => (time ? `${distanceFromNow(time)} ago` : "never");

/** @param {?string} time */
const ends = (time) => (time ? (time > overview.now ? `in ${distanceFromNow(time)}` : `${distanceFromNow(time)} ago`) : "");

/** @param {?string} text */
function command(text) {
  if (!text) return null;
  const code = make("code", {}, text);
  const button = make("button", { type: "button", ariaLabel: `Copy ${text}` }, "Copy");
  button.onclick = async () => {
    getSelection()?.selectAllChildren(code);
    // A page that is not on localhost or HTTPS has no clipboard API.
    const copied = await (navigator.clipboard?.writeText(text) ?? Promise.reject(new Error())).then(
      () => true,
      () => document.execCommand("copy"),
    );
    button.textContent = copied ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  return make("div", { className: "command" }, code, button);
}

/** @param {Row} row */
function drawRow(row) {
  const cell = (/** @type {string} */ className) => make("td", { className });
  const line = rowsByMac.get(row.mac) ?? make("tr", {}, ...["name", "state", "detail", "expiry", "heard"].map(cell));
  const [name, state, detail, expiry, lastHeard] = line.children;
  line.dataset.state = row.state;
  line.classList.toggle("attention", row.needs_attention);
  draw(name, [row.name, row.role], () => [
    make("a", { href: `#${row.mac}` }, row.name || row.mac),
    row.name && make("small", {}, `${row.mac} · ${row.role}`),
  ]);
  draw(detail, [row.detail, row.percent, row.command], () => [
    row.detail,
    row.percent !== null && make("progress", { max: 100, value: row.percent, ariaLabel: "Progress" }),
    command(row.command),
  ]);
  const texts = [row.state, ends(row.expires), heard(row.last_heard)];
  [state, expiry, lastHeard].forEach((element, index) => draw(element, texts[index], () => [texts[index]]));
  return line;
}

/** @param {Row} row @param {string} state */
const isIn = (row, state) => (state === "attention" ? row.needs_attention : row.state === state);

function chosenRows() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (/** @type {Row} */ row) => {
    const text = [row.name, row.domain, row.mac, row.role, row.state, row.detail].join(" ").toLowerCase();
    const digits = row.mac.replaceAll(":", "");
    const isInMac = (/** @type {string} */ word) => word.length > 3 && digits.includes(word.replace(/[-:.]/g, ""));
    return words.every((word) => text.includes(word) || isInMac(word));
  };
  const rank = (/** @type {Row} */ row) => STATES.indexOf(row.state) - (row.needs_attention ? STATES.length : 0);
  return overview.machines
    .filter((row) => (!onlyState || isIn(row, onlyState)) && matches(row))
    .sort((first, second) => rank(first) - rank(second));
}

function drawRows() {
  const [chosen, body, focused] = [chosenRows(), byId("rows"), document.activeElement];
  const lines = new Map(chosen.slice(0, rowLimit).map((row) => [row.mac, drawRow(row)]));
  rowsByMac.forEach((line, mac) => lines.has(mac) || line.remove());
  rowsByMac = lines;
  let next = body.firstElementChild;
  for (const line of lines.values()) {
    if (line === next) next = next.nextElementSibling;
    else body.insertBefore(line, next);
  }
  // A row that is moved loses the focus.
  if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true });
  byId("empty").hidden = chosen.length > 0;
  byId("empty").textContent = overview.machines.length ? "No machine matches." : "The cluster file lists no machine.";
  byId("more").hidden = chosen.length <= rowLimit;
  byId("more").textContent = `Show more (${chosen.length - rowLimit} left)`;
}

const chips = ["attention", ...STATES].map((state) => {
  const chip = make("button", { type: "button", hidden: true });
  const part = make("span", { hidden: true });
  chip.dataset.state = part.dataset.state = state;
  chip.onclick = () => {
    onlyState = onlyState === state ? "" : state;
    drawAll();
  };
  byId("states").append(chip);
  if (!["attention", "unknown", "retired"].includes(state)) byId("bar").prepend(part);
  return { state, chip, part };
});

function drawAll() {
  const count = (/** @type {string} */ state) => overview.machines.filter((row) => isIn(row, state)).length;
  for (const { state, chip, part } of chips) {
    const machines = count(state);
    chip.textContent = `${machines} ${state === "attention" ? "to look at" : state}`;
    chip.ariaPressed = String(state === onlyState);
    chip.hidden = machines === 0 && state !== onlyState;
    part.hidden = machines === 0;
    part.style.flexGrow = String(machines);
  }
  const wanted = overview.machines.length - count("unknown") - count("retired");
  const summary = `${count("enrolled")} of ${wanted} enrolled${count("failed") ? `, ${count("failed")} failed` : ""}`;
  byId("cluster").textContent = overview.cluster;
  draw(byId("summary"), summary, () => [summary]);
  document.title = `${summary} · ${overview.cluster}`;
  drawRows();
}

/** @param {string[]} problems */
function drawProblems(problems) {
  draw(byId("problems"), problems, () => problems.map((text) => make("p", {}, text)));
}

/**
 * @param {Details} details
 * @returns {Record<string, [string, ...Child[]][]>} Each section's terms, with their descriptions.
 */
function describe(details) {
  /** @type {(key: Key) => [string, ...Child[]]} */
  const key = (key) => [`from ${key.address}`, make("code", {}, key.fingerprint), ` ${key.reason}`, command(key.command)];
  /** @type {(term: string, texts: (string | null | undefined)[]) => [string, string][]} */
  const each = (term, texts) => texts.flatMap((text) => (text ? [[term, text]] : []));
  return {
    Machine: [
      ["State", details.state],
      ["Detail", details.detail, command(details.command)],
      ["MAC", details.mac],
      ...each("Domain", [details.domain]),
      ...each("Role", [details.role]),
      ...each("Admission", [details.admission]),
      ...each("Last heard", [details.last_heard]),
    ],
    Key: details.key ? [key(details.key)] : [],
    "Pending keys": details.pending_keys.map(key),
    Certificates: details.certificates.filter((certificate) => certificate.current).map((certificate) => [`until ${certificate.not_after.slice(0, 10)}`, certificate.subject]),
    Hardware: [
      ...each("System", [details.hardware?.system]),
      ...each("Disk", details.hardware?.disks ?? []),
      ...each("Port", details.hardware?.ports ?? []),
      ...each("Missing", details.hardware?.missing ?? []),
      ...each("tpm_ek_sha256 (unverified)", [details.hardware?.tpm_ek_sha256]),
    ],
    Events: details.events.map((event) => [event.time, event.text, event.times > 1 && ` (${event.times} times)`]),
  };
}

/** @param {Details} details */
function drawDetails(details) {
  const sections = byId("sections");
  const section = (/** @type {number} */ index) => sections.children[index] ?? sections.appendChild(make("section"));
  byId("name").textContent = details.name || details.mac;
  const described = Object.entries(describe(details));
  described.forEach(([title, terms], index) => {
    const texts = terms.flat().map((part) => (part instanceof Node ? part.textContent : part));
    const items = terms.flatMap(([term, ...parts]) => [make("dt", {}, term), make("dd", {}, ...parts)]);
    draw(section(index), texts, () => (terms.length ? [make("h3", {}, title), make("dl", {}, ...items)] : []));
  });
  draw(section(described.length), details.log, () =>
    details.log.length ? [make("h3", {}, "Install log"), make("pre", {}, details.log.join("\n"))] : [],
  );
}

/** @param {string} path */
async function get(path) {
  const deadline = new AbortController();
  setTimeout(() => deadline.abort(), DEADLINE_MS);
  const answer = await fetch(path, { cache: "no-store", signal: deadline.signal });
  const body = await answer.json();
  if (!answer.ok) throw new Error(body.errors[0].message);
  return body;
}

async function pollDetails() {
  const wanted = location.hash;
  if (wanted.length < 2) return;
  try {
    const details = await get(`machines/${encodeURIComponent(wanted.slice(1))}`);
    if (wanted === location.hash) drawDetails(details);
  } catch (error) {
    if (!byId("sections").hasChildNodes()) byId("name").textContent = String(error);
  }
}

function followLink() {
  byId("sections").replaceChildren();
  byId("name").textContent = "Loading…";
  if (location.hash.length < 2) dialog.close();
  else if (!dialog.open) dialog.showModal();
  void pollDetails();
}

async function poll() {
  const started = performance.now();
  try {
    overview = await get("machines");
    drawProblems(overview.problems);
    drawAll();
    await pollDetails();
    document.body.classList.remove("stale");
  } catch {
    drawProblems([`The server does not answer${overview.now && `; this is the state as of ${overview.now}`}.`]);
    document.body.classList.add("stale");
  }
  // The page polls less often for a large fleet, on a slow device, and in a hidden tab.
  setTimeout(poll, Math.max(POLL_MS * (document.hidden ? 5 : 1), Math.min(4 * (performance.now() - started), DEADLINE_MS)));
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (dialog.open || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const links = [...byId("rows").querySelectorAll("a")];
  const at = links.findIndex((link) => link === document.activeElement);
  if (event.key === "/" && document.activeElement !== filter) filter.focus();
  else if (step && (at >= 0 || document.activeElement === filter)) (at + step < 0 ? filter : links[at + step])?.focus();
  else return;
  event.preventDefault();
}

filter.oninput = drawRows;
byId("more").onclick = () => {
  rowLimit += PAGE_ROWS;
  drawRows();
};
byId("close").onclick = () => dialog.close();
dialog.onclose = () => {
  if (dialog.open) return;
  rowsByMac.get(location.hash.slice(1))?.querySelector("a")?.focus();
  history.replaceState(null, "", location.pathname);
};
addEventListener("keydown", onKey);
addEventListener("hashchange", followLink);
followLink();
void poll();
