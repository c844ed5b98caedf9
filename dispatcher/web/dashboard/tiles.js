// The tiles that head the overview and the spending page.

import { h } from "./dom.js";

/** Return a tile with one figure. With `href` it is a link. */
export function tile(name, value, note, href) {
  const content = [h("span", name), h("strong", value), h("small", note)];
  return href ? h("a.tile", { href }, content) : h("div.tile", content);
}
