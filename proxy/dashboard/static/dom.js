// Builds elements, and updates the page to match them.
// A string only ever becomes a text node, so names and tags from a catalog cannot inject markup.

/** @typedef {Record<string, string | number | boolean | undefined | (() => void)>} Attributes */

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Creates an HTML element. An attribute whose value is a function becomes the click handler.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Attributes} attributes @param {Child[]} children
 */
export const h = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

/** @param {string} tag @param {Attributes} attributes @param {Child[]} children */
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/**
 * @template {HTMLElement | SVGElement} E
 * @param {E} element @param {Attributes} attributes @param {Child[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value === undefined) continue;
    if (typeof value === "function") element.onclick = value;
    // The Content-Security-Policy refuses a style attribute, but not the style object.
    else if (name === "style") element.style.cssText = String(value);
    else element.setAttribute(name, value === true ? "" : String(value));
  }
  element.append(...toNodes(children));
  return element;
}

/** @param {Child} child @returns {Node[]} */
function toNodes(child) {
  if (Array.isArray(child)) return child.flatMap(toNodes);
  if (!child) return [];
  return [typeof child === "string" ? new Text(child) : child];
}

/**
 * Gives `parent` these children. Only the differences are applied, which preserves focus, selection and scrolling.
 * @param {Element} parent @param {Child[]} children
 */
export function patch(parent, ...children) {
  const [present, wanted] = [[...parent.childNodes], toNodes(children)];
  present.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((next, index) => {
    const node = present[index];
    if (!node) parent.append(next);
    else if (node.nodeName !== next.nodeName) node.replaceWith(next);
    else if (node instanceof HTMLElement || node instanceof SVGElement) patchElement(/** @type {typeof node} */ (next), node);
    else if (node.textContent !== next.textContent) node.textContent = next.textContent;
  });
}

/** @param {HTMLElement | SVGElement} from @param {HTMLElement | SVGElement} to */
function patchElement(from, to) {
  // The `open` of a details element is the user's to set.
  for (const name of to.getAttributeNames()) if (!from.hasAttribute(name) && name !== "open") to.removeAttribute(name);
  for (const { name, value } of from.attributes) {
    if (to.getAttribute(name) === value) continue;
    if (name === "style") to.style.cssText = value;
    else to.setAttribute(name, value);
  }
  to.onclick = from.onclick;
  patch(to, [...from.childNodes]);
}
