// The prompt for a token.

import { hasToken, keepToken } from "./api.js";
import { openDialog } from "./dialog.js";
import { h } from "./dom.js";

/**
 * Resolves to whether a token was given.
 * @param {string} [refusal] What the API said. With it, the prompt has no Cancel.
 * @returns {Promise<boolean>}
 */
export function askForToken(refusal) {
  // A header cannot hold other characters.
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
    keepToken(input.value.trim());
    dialog.close("given");
  };
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "given")));
}
