// The view of the selected service: a title, and the panels in `PANELS`, one below another.
// A panel is a function from the service and the store to elements.

import { charts } from "./charts.js";
import { policyControls } from "./controls.js";
import { h } from "./dom.js";
import { count, sum } from "./format.js";
import { instances } from "./instances.js";
import { pools } from "./pools.js";
import { rollout } from "./rollout.js";
import { code, quiet, section, shareList, state, table } from "./widgets.js";

/** @typedef {(service: Service, store: import("./store.js").Store) => Child} Panel */

/** Each redraw builds every panel afresh, and `patch` applies the differences. @type {Panel[]} */
const PANELS = [title, ownProblems, rollout, pools, charts, instances, routes];

/** @param {import("./store.js").Store} store @param {string} name @returns {Child} */
export function serviceView(store, name) {
  const service = store.services.get(name);
  if (service) return PANELS.map((panel) => h("div", {}, panel(service, store)));
  if (!store.loaded) return null;
  return h("div", { class: "blank" },
    h("h1", {}, name ? `No service is named ${name}` : "No services yet"),
    h("p", {}, "A service appears here once an instance has a tag such as ", code("tagway.route=shop.example.com"), "."));
}

/** @type {Panel} */
function title(service, store) {
  const serving = sum(service.pools.map((pool) => pool.serving));
  const total = sum(service.pools.map((pool) => pool.instances.length));
  return h("div", { class: "title" },
    h("h1", {}, service.name),
    state(serving === 0 ? "bad" : serving < total ? "warn" : "good", `${serving} of ${count(total, "instance")} serving`),
    store.canWrite && policyControls(service));
}

/** @type {Panel} */
function ownProblems(service, store) {
  const own = store.problems.filter((problem) => problem.service === service.name);
  return own.length > 0 && h("p", { class: "notice" },
    own[0].message, own.length > 1 && quiet(` (and ${count(own.length - 1, "more problem")})`));
}

/** @type {Panel} */
function routes({ name }, store) {
  const own = store.routes.filter((route) => route.pools.some((share) => share.service === name));
  if (own.length === 0) return section("Routes", "None forwards to this service.");
  return section("Routes", "in order of precedence", table(["Route", "Goes to", "Listeners", "Declared by"],
    own.map((route) => [
      code(route.route),
      route.pools.some((share) => share.percent > 0) ? shareList(route.pools, name) : state("bad", "nothing"),
      route.listeners.join(", "),
      quiet(code(route.origin)),
    ])));
}
