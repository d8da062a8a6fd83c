// Modal dialogs, and the confirmation that every write goes through.
// The confirmation shows the server's preview and any refusal beforehand. Once a write has been sent it cannot be taken
// back, so its dialog stays open until the outcome is known.

import { statusOf } from "./api.js";
import { h } from "./dom.js";
import { cause } from "./format.js";

const PREVIEW_INTERVAL_MS = 2000;

/**
 * Opens a dialog. Cancel and Escape close it if `mayCancel` agrees, and the returned `close` always does.
 * @param {string} title @param {Child} body @param {Child} buttons @param {() => boolean} mayCancel
 */
export function openDialog(title, body, buttons, mayCancel) {
  const dialog = h("dialog", { "aria-label": title });
  const cancel = h("button", { type: "button", onclick: () => mayCancel() && close() }, "Cancel");
  const form = h("form", {}, h("h1", {}, title), body, h("div", { class: "buttons" }, cancel, buttons));
  function close() {
    dialog.close();
    dialog.remove();
  }
  dialog.oncancel = (event) => {
    event.preventDefault();
    if (mayCancel()) close();
  };
  // A browser closes a dialog at a second Escape whatever the page says, so the dialog is opened again.
  dialog.onclose = () => dialog.isConnected && dialog.showModal();
  dialog.append(form);
  document.body.append(dialog);
  dialog.showModal();
  return { dialog, form, cancel, close };
}

/**
 * @typedef {object} Write
 * @property {string} title
 * @property {Child} body
 * @property {string} verb The label of the button that confirms.
 * @property {() => Promise<Preview>} [preview] Asks what the write would do with the dialog's present input.
 * @property {(preview: Preview | undefined) => void} [draw] Shows the preview, or that there is no result to show.
 * @property {() => Promise<void>} [check] Throws if the dialog is out of date. A cancel still stops the write meanwhile.
 * @property {(force: boolean) => Promise<unknown>} write
 */

/** Shows what a write will change, and makes it once the user confirms. @param {Write} write */
export function confirmWrite(write) {
  new Confirmation(write).refreshPreview();
}

class Confirmation {
  #write;
  #view;
  #refusal = h("p", { class: "refusal", role: "alert" });
  #progress = h("p", { class: "notice", role: "status", hidden: true });
  #submit = h("button", { class: "primary" });
  #force = h("button", { type: "button", class: "danger", hidden: true, onclick: () => this.#attempt(true) }, "Force it");
  /** @type {"editing" | "checking" | "sent" | "done"} */ #stage = "editing";
  #triedToCancel = false;
  /** Why the last attempt failed. This takes the place of the preview's refusal until the input changes. */
  #failure = "";
  #wasRefused = false;
  #latestPreview = 0;
  #previewTimer = 0;

  /** @param {Write} write */
  constructor(write) {
    this.#write = write;
    this.#submit.textContent = write.verb;
    const body = [write.body, this.#refusal, this.#progress];
    this.#view = openDialog(write.title, body, [this.#force, this.#submit], () => this.#mayCancel());
    const { form, cancel } = this.#view;
    // Cancel has the focus, so that a second Enter changes nothing.
    (form.querySelector("input") ?? cancel).focus();
    form.onsubmit = (event) => {
      event.preventDefault();
      this.#attempt(false);
    };
    form.oninput = () => {
      this.#clearFailure();
      this.refreshPreview();
    };
  }

  /** Reads the preview, and again at intervals, since health and rollouts change while a dialog is open. */
  async refreshPreview() {
    const { preview, draw } = this.#write;
    clearTimeout(this.#previewTimer);
    if (!preview || this.#stage !== "editing" || !this.#view.dialog.isConnected) return;
    const request = ++this.#latestPreview;
    let result;
    let objection;
    try {
      result = await preview();
      objection = result.refusal && `tagway would refuse this: ${result.refusal.message}.`;
    } catch (error) {
      objection = `No preview: ${cause(error)}.`;
    }
    if (request !== this.#latestPreview || this.#stage !== "editing") return;
    draw?.(result?.refusal?.forcible === false ? undefined : result);
    const warning = result?.ends_rollout ? "This ends the rollout that is under way, with no verdict." : "";
    const message = this.#failure || objection || warning;
    // Setting the same text again would have a screen reader repeat it.
    if (this.#refusal.textContent !== message) this.#refusal.textContent = message;
    // Force is offered only after a refused attempt, so that it always takes a second decision.
    this.#force.hidden = !(this.#wasRefused && result?.refusal?.forcible);
    this.#previewTimer = setTimeout(() => this.refreshPreview(), PREVIEW_INTERVAL_MS);
  }

  #mayCancel() {
    if (this.#stage !== "sent") return true;
    this.#triedToCancel = true;
    this.#say("It is too late to cancel: the change has been sent. Waiting for the outcome…");
    return false;
  }

  /** @param {boolean} forced */
  async #attempt(forced) {
    this.#clearFailure();
    this.#triedToCancel = false;
    this.#enter("checking");
    try {
      await this.#write.check?.();
      if (!this.#view.dialog.isConnected) return;
      this.#enter("sent");
      await this.#write.write(forced);
      this.#succeed();
    } catch (error) {
      this.#fail(error);
    }
  }

  #succeed() {
    if (!this.#triedToCancel) return this.#view.close();
    this.#enter("done");
    this.#say("It was too late to cancel, and the change was made.");
    this.#submit.hidden = true;
    this.#view.cancel.textContent = "Close";
    this.#view.cancel.focus();
  }

  /** @param {unknown} error */
  #fail(error) {
    this.#failure = this.#stage === "sent" ? describeFailure(error) : `Not done: ${cause(error)}.`;
    this.#refusal.textContent = this.#failure;
    this.#wasRefused = statusOf(error) === 409;
    this.#enter("editing");
    this.#say("");
    this.#view.cancel.focus();
    this.refreshPreview();
  }

  #clearFailure() {
    this.#failure = this.#refusal.textContent = "";
    this.#wasRefused = false;
    this.#force.hidden = true;
  }

  /** The input is locked during an attempt, so that the write is the one that was confirmed. @param {"editing" | "checking" | "sent" | "done"} stage */
  #enter(stage) {
    this.#stage = stage;
    for (const control of [this.#submit, ...this.#view.form.querySelectorAll("input, select")]) {
      control.toggleAttribute("disabled", stage !== "editing");
    }
    if (stage === "sent") this.#say("Waiting for tagway…");
  }

  /** @param {string} text */
  #say(text) {
    this.#progress.textContent = text;
    this.#progress.hidden = text === "";
  }
}

/** Says what became of a write that was sent and failed. @param {unknown} error */
function describeFailure(error) {
  const status = statusOf(error) ?? 0;
  if (status === 503) return `The policy store did not confirm the change: ${cause(error)}. Traffic follows the policy that this page shows.`;
  if (status === 0 || status >= 500) return `The outcome is unknown: ${cause(error)}. Look at the service before you try again.`;
  return `Not done: ${cause(error)}.`;
}
