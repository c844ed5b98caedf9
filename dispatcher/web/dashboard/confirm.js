// Asks for confirmation in a modal dialog, which may have fields to fill in.

import { h } from "./dom.js";

/** Ask a question. Resolves to the fields' values if the user agrees, and otherwise to null. */
export function confirmation(question, yes, ...content) {
  return new Promise((resolve) => {
    let answer = null;
    function onsubmit(event) {
      event.preventDefault();
      answer = Object.fromEntries(new FormData(event.target));
      dialog.close();
    }
    const close = () => dialog.close();
    const back = h("button", { type: "button", onclick: close }, "Go back");
    const dialog = h("dialog.confirmation", { "aria-label": question },
      h("form", { onsubmit },
        h("h2", question),
        content,
        h("div.buttons", back, h("button.primary", yes))));
    dialog.addEventListener("close", () => {
      removeEventListener("hashchange", close);
      dialog.remove();
      resolve(answer);
    });
    addEventListener("hashchange", close);
    document.body.append(dialog);
    dialog.showModal();
  });
}
