// @ts-check
// The dialog with one machine's details. It is open while the URL's fragment names a machine.

import { ServerError, getDetails } from "./api.js";
import { byId, command, draw, make } from "./dom.js";
import { linkTo } from "./list.js";

/**
 * @typedef {import("./api.js").Details} Details
 * @typedef {[string, ...import("./dom.js").Child[]]} Term A term, and then its description.
 */

export const dialog = /** @type {HTMLDialogElement} */ (byId("details"));
const machineInUrl = () => location.hash.slice(1);
let shownMachine = "";

/** @param {Details} details @returns {Record<string, Term[]>} The terms of each section. */
function describe(details) {
  const { bmc, hardware, versions, doctor_failure: failure } = details;
  /** @type {(key: import("./api.js").Key) => Term} */
  const key = (key) => [`from ${key.address}`, make("code", {}, key.fingerprint), ` ${key.reason}`, command(key.command)];
  /** @type {(term: string, texts: (string | null | undefined)[]) => Term[]} */
  const each = (term, texts) => texts.flatMap((text) => (text ? [[term, text]] : []));
  const reason = details.health_reason;
  const age = details.health === "unreachable" ? ", when last heard" : "";
  return {
    Machine: [
      ["State", details.state],
      ["Detail", details.detail, command(details.command)],
      ["MAC", details.mac],
      ...each("Address", details.addresses),
      ...each("Domain", [details.domain]),
      ...each("Role", [details.role]),
      ...each("BMC", [bmc?.address]),
      ...each("Power", [bmc && (bmc.power ?? (bmc.since ? "unknown" : "not asked yet; run glowplug-server power --all status"))]),
      ...each("Admission", [details.admission]),
      ...each("Last heard", [details.last_heard]),
    ],
    Health: [
      ...each("Node", [details.health?.replace("_", " ")]),
      ...each("Reason", [reason && !details.detail.includes(reason) ? reason : null]),
      ...each(`Doctor${age}`, [failure && `${failure.check}: ${failure.cause}`]),
      ...each("Remedy", [failure?.remedy]),
      ...each(`etcd${age}`, [details.etcd?.replace("_", " ")]),
      ...each("OS", [versions.system]),
      ...each("kubelet", [versions.kubelet]),
      ...each("glowplug", [versions.glowplug]),
    ],
    Key: details.key ? [key(details.key)] : [],
    "Pending keys": details.pending_keys.map(key),
    Certificates: details.certificates
      .filter((certificate) => certificate.current)
      .map((certificate) => [`until ${certificate.not_after.slice(0, 10)}`, certificate.subject]),
    Hardware: [
      ...each("System", [hardware?.system]),
      ...each("Disk", hardware?.disks ?? []),
      ...each("Port", hardware?.ports ?? []),
      ...each("Missing", hardware?.missing ?? []),
      ...each("tpm_ek_sha256 (unverified)", [hardware?.tpm_ek_sha256]),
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

export async function refreshDetails() {
  const machine = machineInUrl();
  if (!machine) return;
  let [details, note] = [/** @type {?Details} */ (null), ""];
  try {
    details = await getDetails(machine);
  } catch (error) {
    if (error instanceof ServerError) note = error.message;
    else if (!byId("sections").hasChildNodes()) note = "The details will appear when the server answers.";
  }
  if (machine !== machineInUrl()) return;
  byId("note").textContent = note;
  if (details) drawDetails(details);
}

export function followUrl() {
  if (!machineInUrl()) return dialog.close();
  shownMachine = machineInUrl();
  byId("sections").replaceChildren();
  byId("name").textContent = linkTo(shownMachine)?.textContent ?? shownMachine;
  byId("note").textContent = "Loading…";
  if (!dialog.open) dialog.showModal();
  void refreshDetails();
}

addEventListener("hashchange", (event) => {
  if (machineInUrl() && !new URL(event.oldURL).hash) history.replaceState({ followsList: true }, "");
  followUrl();
});
byId("close").onclick = () => dialog.close();
dialog.onclose = () => {
  if (dialog.open) return;
  linkTo(shownMachine)?.focus();
  if (!machineInUrl()) return;
  // Going back leaves no step in the history. After a shared link, there is no list to go back to.
  if (history.state?.followsList) history.back();
  else history.replaceState(null, "", location.pathname + location.search);
};
