// @ts-check
// Builds elements. Anyone can send a report, so every value is inserted as a text node, and never
// parsed as markup.

/** @typedef {Node | string | null | undefined | false} Child */

/** @type {WeakMap<Element, string>} */
const drawn = new WeakMap();

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {Record<string, unknown>} properties
 * @param {Child[]} children
 */
export function make(tag, properties = {}, ...children) {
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
export function draw(element, facts, children) {
  const snapshot = JSON.stringify(facts);
  if (drawn.get(element) === snapshot) return;
  drawn.set(element, snapshot);
  element.replaceChildren(...children().flatMap((child) => child || []));
}

/** @type {(element: Element, text: string) => void} */
export const drawText = (element, text) => draw(element, text, () => [text]);

/**
 * Returns a command with a button that copies it. Only root can open the server's state.
 * @param {?string} commandLine
 */
export function command(commandLine) {
  if (!commandLine) return null;
  const text = `sudo ${commandLine}`;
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
