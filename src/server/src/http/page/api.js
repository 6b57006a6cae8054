// @ts-check
// The server's JSON, and how it is fetched.

/**
 * @typedef {{name: string, mac: string, state: string, detail: string, domain: string,
 *   role: string, last_heard: ?string, percent: ?number, needs_attention: boolean,
 *   command: ?string, expires: ?string, behind: string[], needs_reinstall: string[],
 *   awaits_reboot: boolean, rollout: ?string, addresses: string[], health: ?string,
 *   health_reason: ?string, etcd: ?string,
 *   bmc: ?{address: string, power: ?string, problem: ?string, since: ?string},
 *   versions: {system: ?string, kubelet: ?string, glowplug: ?string},
 *   doctor_failure: ?{check: string, cause: string, remedy: string}}} Row
 * @typedef {{is_stopped: boolean, done: number, total: number, machine: string, headline: string,
 *   detail: string}} Rollout
 * @typedef {{state: string, headline: string, detail: string, command: ?string}} Rotation
 * @typedef {{cluster: string, now: string, problems: string[], rollout: ?Rollout,
 *   rotation: ?Rotation, machines: Row[]}} Overview
 * @typedef {{fingerprint: string, address: string, reason: string, command: ?string}} Key
 * @typedef {Row & {admission: ?string, key: ?Key, pending_keys: Key[], log: string[],
 *   certificates: {subject: string, not_after: string, current: boolean}[],
 *   events: {time: string, text: string, times: number}[],
 *   hardware: ?{system: string, disks: string[], ports: string[], missing: string[],
 *     tpm_ek_sha256: ?string}}} Details
 */

export const DEADLINE_MS = 10000;

/** The server has answered with an error, and the message is its own. */
export class ServerError extends Error {}

/** @param {string} path */
async function get(path) {
  const deadline = new AbortController();
  setTimeout(() => deadline.abort(), DEADLINE_MS);
  const answer = await fetch(path, { cache: "no-store", signal: deadline.signal });
  const body = await answer.json();
  if (!answer.ok) throw new ServerError(body.errors[0].message);
  return body;
}

/** @type {() => Promise<Overview>} */
export const getOverview = () => get("machines");

/** @type {(machine: string) => Promise<Details>} */
export const getDetails = (machine) => get(`machines/${encodeURIComponent(machine)}`);
