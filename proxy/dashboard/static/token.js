// The dialog that asks for an API token.
// The dialog opens when the event stream gets 401, and when a read-only user wants to enter another token.

import { hasToken, storeToken } from "./api.js";
import { openDialog } from "./dialog.js";
import { h } from "./dom.js";

/**
 * Resolves to whether a token was given.
 * @param {string} [refusal] The API's error message. If one is given, the dialog has no Cancel button.
 * @returns {Promise<boolean>}
 */
export function askForToken(refusal) {
  // The pattern allows only printable ASCII, since the token is sent in a header.
  const input = h("input", { type: "password", required: true, autofocus: true, pattern: "[ -~]+", autocomplete: "off" });
  const { dialog, form, cancel } = openDialog("Enter a token", [
    h("p", {}, "A read token shows everything, and a write token adds the controls. This tab keeps it until it closes."),
    h("label", {}, "Token", input),
    refusal && (hasToken()
      ? h("p", { class: "refusal", role: "alert" }, `The token was refused: ${refusal}`)
      : h("p", { class: "quiet" }, `tagway says: ${refusal}`)),
  ], h("button", { class: "primary" }, "Continue"));
  cancel.hidden = Boolean(refusal);
  form.onsubmit = (event) => {
    event.preventDefault();
    storeToken(input.value.trim());
    dialog.close("given");
  };
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "given")));
}
