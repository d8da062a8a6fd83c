// Maintenance mode: the button that begins or ends it, and the notice on the service's page while it lasts.

import { call, servicePath } from "./api.js";
import { confirmWrite } from "./dialog.js";
import { h } from "./dom.js";
import { writeButton } from "./token.js";

/** @param {Service} service */
export const maintenanceControl = (service) => (service.policy.maintenance
  ? writeButton(service.name, "End maintenance", { onclick: () => confirmEnd(service) })
  : writeButton(service.name, "Maintenance", { onclick: () => confirmBegin(service) }));

/** @type {import("./service.js").Panel} */
export function maintenanceNotice({ policy: { maintenance } }) {
  if (!maintenance) return null;
  const { allow, retry_after_seconds } = maintenance;
  return h("p", { class: "notice", role: "status" },
    `In maintenance: requests get a 503, and are told to retry after ${retry_after_seconds} s.`,
    allow.length > 0 && ` Clients in ${allow.join(", ")} pass.`);
}

/** @param {Service} service */
function confirmBegin({ name }) {
  const text = { autocomplete: "off", spellcheck: "false" };
  const allow = h("input", { ...text, name: "allow", placeholder: "10.0.0.0/8, 192.0.2.7" });
  const retryAfter = h("input", { ...text, name: "retry-after", value: "5m", required: true });
  confirmWrite({
    title: `Put ${name} into maintenance`,
    body: h("div", {},
      h("p", {}, "Its routes answer 503 with the maintenance page at once, on every replica."),
      h("label", {}, "Networks that pass", allow),
      h("label", {}, "Retry after", retryAfter)),
    verb: "Begin maintenance",
    write: () => call(`${servicePath(name)}/maintenance`, "PUT", { allow: allow.value.split(/[\s,]+/), retry_after: retryAfter.value }),
  });
}

/** @param {Service} service */
function confirmEnd({ name, pools }) {
  const isEmpty = pools.every((pool) => pool.serving === 0);
  confirmWrite({
    title: `End the maintenance of ${name}`,
    body: h("p", {}, "Its routes take requests again at once, on every replica.",
      isEmpty && h("b", {}, " No instance serves, so those requests will fail.")),
    verb: "End it",
    write: () => call(`${servicePath(name)}/maintenance`, "DELETE"),
  });
}
