// The status line, which says what an action did.

import { h } from "./dom.js";

const line = h("div.outcome", { role: "status" });
document.body.append(line);

/** Show a message until it is dismissed or the page changes. With no message, clear the line. */
export function announce(message, { isError = false } = {}) {
  line.replaceChildren();
  if (!message) return;
  line.append(h(isError ? "p.bad" : "p.active",
    h("span", message),
    h("button", { type: "button", onclick: () => announce() }, "Dismiss")));
}

addEventListener("hashchange", () => announce());
