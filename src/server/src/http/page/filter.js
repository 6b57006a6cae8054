// @ts-check
// Chooses and orders the machines. The filter is kept in the URL, so that it can be shared.

/** @typedef {import("./api.js").Row} Row */

/** The values of `statusOf`, in the order in which machines are listed. */
export const STATUSES = [
  "failed",
  "unreachable",
  "not_ready",
  "pending",
  "installing",
  "installed",
  "expected",
  "imported",
  "enrolled",
  "ready",
  "unknown",
  "retired",
];

/**
 * Returns what gives a machine its colour. A machine is `ready` only if nothing is wrong with it.
 * @param {Row} row
 */
export function statusOf(row) {
  if (row.rollout === "failed") return "failed";
  if (row.health === "ready" && row.needs_attention) return "enrolled";
  return row.health ?? row.state;
}

/** @typedef {{id: string, label: string, has: (row: Row) => boolean}} Group */

/** @type {(id: string) => Group} */
const inState = (id) => ({ id, label: id, has: (row) => row.state === id });
/** @type {(id: string) => Group} */
const withHealth = (id) => ({ id, label: id.replace("_", " "), has: (row) => row.health === id });

/** @type {Group[]} */
export const DRIFTS = [
  { id: "behind", label: "behind", has: (row) => row.behind.length > 0 },
  { id: "needs_reinstall", label: "needs reinstall", has: (row) => row.needs_reinstall.length > 0 },
  { id: "awaits_reboot", label: "awaits reboot", has: (row) => row.awaits_reboot },
];

/** @type {Group[]} Each group has a button with its count. */
export const GROUPS = [
  { id: "attention", label: "to look at", has: (row) => row.needs_attention },
  inState("failed"),
  ...["unreachable", "not_ready"].map(withHealth),
  ...["pending", "installing", "installed", "expected", "imported", "enrolled"].map(inState),
  withHealth("ready"),
  ...DRIFTS,
  ...["unknown", "retired"].map(inState),
];

/** @typedef {{text: string, group: string}} Filter */

/** @returns {Filter} */
export function filterFromUrl() {
  const query = new URLSearchParams(location.search);
  const group = GROUPS.find(({ id }) => id === query.get("only"));
  return { text: query.get("q") ?? "", group: group?.id ?? "" };
}

/** @param {Filter} filter */
export function storeInUrl({ text, group }) {
  const url = new URL(location.href);
  const parameters = Object.entries({ q: text, only: group }).filter(([, value]) => value);
  url.search = String(new URLSearchParams(parameters));
  history.replaceState(history.state, "", url);
}

/** @param {Row} row @param {string[]} words */
function matches(row, words) {
  const text = [row.name, row.domain, row.mac, row.role, row.state, row.health, row.detail]
    .concat(row.addresses, Object.values(row.versions))
    .join(" ")
    .toLowerCase();
  const macDigits = row.mac.replaceAll(":", "");
  // A MAC address may be written in groups of four digits, but the start of an IP address must not
  // be taken for one.
  const isInMac = (/** @type {string} */ word) =>
    word.length > 3 && !/^\d{1,3}\.\d{1,3}(\.|$)/.test(word) && macDigits.includes(word.replace(/[-:.]/g, ""));
  return words.every((word) => text.includes(word) || isInMac(word));
}

/** @param {Row} row */
function rank(row) {
  if (row.rollout === "failed") return -1;
  const tier = row.needs_attention ? 0 : row.rollout === "working" ? 1 : 2;
  return tier * STATUSES.length + STATUSES.indexOf(statusOf(row));
}

/**
 * Returns the machines that pass the filter, with those that need attention first.
 * @param {Row[]} rows
 * @param {Filter} filter
 */
export function choose(rows, filter) {
  const words = filter.text.toLowerCase().split(/\s+/).filter(Boolean);
  const group = GROUPS.find(({ id }) => id === filter.group);
  return rows
    .filter((row) => (!group || group.has(row)) && (!words.length || matches(row, words)))
    .sort((first, second) => rank(first) - rank(second));
}

/**
 * Returns the machine that Enter opens: the only match, or the only one with exactly this name or
 * address. A search for w1 also finds w10.
 * @param {Row[]} rows
 * @param {Filter} filter
 */
export function singleMatch(rows, filter) {
  const [chosen, text] = [choose(rows, filter), filter.text.trim().toLowerCase()];
  const exact = chosen.filter((row) => text && [row.name, row.domain, ...row.addresses].includes(text));
  return [chosen, exact].find((candidates) => candidates.length === 1)?.[0];
}
