// Builds elements, and updates those on the page in place. A string is always text, never HTML.

const SVG = new Set(["svg", "g", "path", "line", "rect", "text", "title", "circle"]);
const HANDLERS = ["onclick", "onsubmit", "onchange", "oninput"];

/**
 * Build an element: h("td.number", {title: "..."}, child, ...).
 * Children may be lists, and null and false are left out.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) {
      element[name] = value;
    } else if (value != null && value !== false) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  element.append(...nodes(children));
  return element;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false)
    .map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

/**
 * Give `parent` these children, changing only what differs, so that focus, selection and typing
 * survive a refresh. Children with a data-key are matched by it: a focused button must not come to
 * mean another job. An element with data-own manages its own content, and is left alone.
 */
export function show(parent, ...children) {
  const fresh = nodes(children);
  const keys = new Set(fresh.map(keyOf));
  for (const child of [...parent.childNodes]) {
    if (!keys.has(keyOf(child))) child.remove();
  }
  fresh.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (old?.nodeName === node.nodeName && keyOf(old) === keyOf(node)) patch(old, node);
    else if (old && !keyOf(old) && !keyOf(node)) old.replaceWith(node);
    else parent.insertBefore(node, old ?? null);
  });
  while (parent.childNodes.length > fresh.length) parent.lastChild.remove();
}

const keyOf = (node) => node.dataset?.key;

function patch(old, node) {
  if (old === node) return;
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
    return;
  }
  if (old.hasAttribute("data-own")) return;
  // Keep what the user has typed, unless the page has a new value for the field, as after Back.
  if (old instanceof HTMLInputElement && old.defaultValue !== node.defaultValue) {
    old.value = node.defaultValue;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = node[name];
  show(old, ...node.childNodes);
}
