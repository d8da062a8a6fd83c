// This tab's API token: the dialog that asks for one, whose it is, and which services it may steer.
// A token is tried before it is stored, so a wrong one never replaces one that works.

import { call, forgetToken, statusOf, storedToken, storeToken } from "./api.js";
import { openDialog } from "./dialog.js";
import { h } from "./dom.js";
import { cause } from "./format.js";
import { quiet } from "./widgets.js";

/** Who tagway takes this tab for, as the event stream last said. @type {Events["hello"] | undefined} */
let caller;

/** @param {Events["hello"]} hello */
export function setCaller(hello) {
  caller = hello;
}

/**
 * Returns a button that changes one service or several. The button is disabled, and its title says why, if the token
 * does not cover them all or if there is an `obstacle`.
 * @param {string | string[]} service @param {string} label @param {import("./dom.js").Attributes} attributes @param {string | false} [obstacle]
 */
export function writeButton(service, label, attributes, obstacle) {
  const allowed = caller?.services;
  const services = [service].flat();
  const isCovered = services.length > 0 && services.every((name) => allowed?.includes(name));
  const reason = allowed && !isCovered ? `The token ${caller?.by} may steer only ${allowed.join(", ")}` : obstacle;
  return h("button", { ...attributes, disabled: Boolean(reason), title: reason }, label);
}

/** The header's part: the token's name, and the buttons that change it and sign out. */
export function tokenControls() {
  const isSignedIn = storedToken() !== "";
  const isReadOnly = caller?.can_write === false;
  const scope = caller?.services ? `, for ${caller.services.join(", ")}` : "";
  return [
    isSignedIn && caller?.by && quiet(`Signed in as ${caller.by}${scope}`),
    (isSignedIn || isReadOnly)
      && h("button", { class: "small", title: "Enter another token", onclick: changeToken }, isReadOnly ? "Read-only" : "Change token"),
    isSignedIn && h("button", { class: "small", onclick: signOut }, "Sign out"),
  ];
}

async function changeToken() {
  // The reload drops whatever the old token was allowed to see.
  if (await askForToken({ isRequired: false })) location.reload();
}

function signOut() {
  forgetToken();
  location.reload();
}

/** Asks for a token until tagway accepts one. The event stream calls this when it gets a 401. */
export async function demandToken() {
  const hadSession = caller !== undefined;
  await askForToken({ isRequired: true });
  if (hadSession) location.reload();
}

/** Resolves to whether a token was accepted. @param {{isRequired: boolean}} options @returns {Promise<boolean>} */
function askForToken({ isRequired }) {
  const input = h("input", { type: "password", required: true, autofocus: true, autocomplete: "off" });
  const isRevoked = isRequired && storedToken() !== "";
  const refusal = h("p", { class: "refusal", role: "alert" }, isRevoked && "tagway no longer accepts this tab's token. Enter another.");
  const { dialog, form, cancel, close } = openDialog("Enter a token", [
    h("p", {}, "Ask whoever runs this tagway for a token. A read token shows what is happening, and a write token adds the controls. "
      + "This tab keeps it until you sign out or close the tab."),
    h("label", {}, "Token", input),
    refusal,
    isRequired && quiet("A tagway with no tokens admits only browsers on its own host. Start it with TAGWAY_ADMIN_TOKEN to admit others."),
  ], [
    isRevoked && h("button", { type: "button", onclick: signOut }, "Sign out"),
    h("button", { class: "primary" }, "Continue"),
  ], () => !isRequired);
  cancel.hidden = isRequired;

  return new Promise((resolve) => {
    dialog.addEventListener("close", () => dialog.open || resolve(false));
    form.onsubmit = async (event) => {
      event.preventDefault();
      const token = input.value.trim();
      refusal.textContent = "";
      const fault = await tryToken(token);
      if (!dialog.open) return;
      if (fault) {
        refusal.textContent = isRequired || !storedToken() ? fault : `${fault} This tab keeps the token that it had.`;
        input.select();
        return;
      }
      storeToken(token);
      resolve(true);
      close();
    };
  });
}

/** Returns why `token` cannot be used, or an empty string. @param {string} token */
async function tryToken(token) {
  const wrong = "The token was refused. Check that you copied all of it, and that it is for this tagway.";
  // A token travels in a header, which holds only printable ASCII.
  if (!/^[ -~]+$/.test(token)) return wrong;
  try {
    await call("status", "GET", undefined, token);
    return "";
  } catch (error) {
    return statusOf(error) === 401 ? wrong : `The token could not be checked: ${cause(error)}.`;
  }
}
