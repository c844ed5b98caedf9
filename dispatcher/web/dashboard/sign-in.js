// The form that asks for a token, and stores it once the daemon has accepted it.

import { checkToken, token } from "./api.js";
import { h, show } from "./dom.js";
import { sentence } from "./parts.js";

export const UNKNOWN_TOKEN = "That token is not known here.";

/** Return the form, with a complaint if one is given. It calls `onSignedIn` when it is done. */
export function signInForm(complaint, onSignedIn) {
  const field = h("input", {
    name: "token",
    type: "password",
    required: true,
    pattern: " *[!-~]+ *",
    autocomplete: "current-password",
  });
  const verdict = h("p.error", { role: "alert" }, complaint);

  async function onsubmit(event) {
    event.preventDefault();
    const typed = field.value.trim();
    show(verdict);
    try {
      await checkToken(typed);
    } catch (refusal) {
      const why = refusal.status === 401 ? UNKNOWN_TOKEN : `Not signed in: ${refusal.message}.`;
      show(verdict, sentence(why));
      if (field.value.trim() === typed) field.select();
      return;
    }
    token.set(typed);
    onSignedIn();
  }

  return h("form.sign-in", { onsubmit },
    h("h1", "Sign in"),
    h("label", "Token", field),
    h("p.quiet", "The admin's is in the file named ", h("code", "token"),
      " in the daemon's state directory. This browser keeps yours until you sign out."),
    h("button", "Sign in"),
    verdict);
}
