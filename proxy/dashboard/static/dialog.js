// Modal dialogs, and the confirmation that every write goes through.
// If the API refuses a write, the dialog stays open and shows why. It offers to force the write where the API allows
// that.

import { ApiError } from "./api.js";
import { h } from "./dom.js";
import { cause } from "./format.js";

/** @param {string} title @param {Child} body @param {HTMLButtonElement[]} buttons */
export function openDialog(title, body, ...buttons) {
  const dialog = h("dialog", { "aria-label": title });
  const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const form = h("form", {}, h("h1", {}, title), body, h("div", { class: "buttons" }, cancel, buttons));
  dialog.append(form);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
  return { dialog, form, cancel };
}

/**
 * Shows what a write will change, and calls `write` once the user confirms.
 * @param {string} title @param {Child} body @param {string} verb
 * @param {(force: boolean) => Promise<unknown>} write
 */
export function confirmWrite(title, body, verb, write) {
  const refusal = h("p", { class: "refusal", role: "alert" });
  const submit = h("button", { class: "primary" }, verb);
  const force = h("button", { type: "button", class: "danger", hidden: true, onclick: () => attempt(true) }, "Force it");
  const { dialog, form, cancel } = openDialog(title, [body, refusal], force, submit);
  // Cancel has the focus, so that a second Enter changes nothing.
  (form.querySelector("input") ?? cancel).focus();

  /** @param {boolean} forced */
  async function attempt(forced) {
    submit.disabled = force.disabled = true;
    try {
      await write(forced);
      dialog.close();
    } catch (error) {
      const status = error instanceof ApiError ? error.status : undefined;
      refusal.textContent = `${status === 0 ? "The outcome is unknown" : "Not done"}: ${cause(error)}`;
      force.hidden = !(status === 409 && /\bforce/.test(cause(error)));
      cancel.focus();
    }
    submit.disabled = force.disabled = false;
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    attempt(false);
  };
  // The offer to force applies only to the input that was refused, so an edit withdraws it.
  form.addEventListener("input", () => {
    force.hidden = true;
    refusal.textContent = "";
  });
}
