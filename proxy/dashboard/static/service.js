// The view of the selected service: a title, and the panels in `PANELS`, one below another.
// A panel is a function from the service and the store to elements.

import { charts } from "./charts.js";
import { headcount, OUTAGES } from "./condition.js";
import { policyControls } from "./controls.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { failuresIn } from "./history.js";
import { instances } from "./instances.js";
import { maintenanceNotice } from "./maintenance.js";
import { describeFailure, isFailing, sourceNotices } from "./overview.js";
import { pools } from "./pools.js";
import { rollout } from "./rollout.js";
import { code, quiet, section, shareList, since, state, table } from "./widgets.js";

/** @typedef {(service: Service, store: import("./store.js").Store) => Child} Panel */

/** Each redraw builds every panel afresh, and `patch` applies the differences. @type {Panel[]} */
const PANELS = [
  title, maintenanceNotice, ({ name }, store) => notices(name, store), rollout, pools,
  ({ name }, store) => charts(name, store), instances, routes,
];

/** @param {import("./store.js").Store} store @param {string} name @returns {Child} */
export function serviceView(store, name) {
  const service = store.services.get(name);
  if (service) return PANELS.map((panel) => h("div", {}, panel(service, store)));
  if (!store.loaded) return null;
  const isOnRecord = store.conditions.has(name) || store.past.events.some((event) => event.service === name)
    || store.history.timeline(name, store.past.range).some((tick) => tick.services.has(name));
  if (isOnRecord) return departedView(name, store).map((panel) => h("div", {}, panel));
  return store.past.loaded && h("div", { class: "blank" },
    h("h1", {}, `No service is named ${name}`),
    h("p", {}, "A service appears here once an instance has a tag such as ", code("tagway.route=shop.example.com"), "."));
}

/** A service that has left the catalog keeps its page, for the sake of its history. @param {string} name @param {import("./store.js").Store} store */
const departedView = (name, store) => [
  h("div", { class: "title" }, h("h1", {}, name), state(store.conditions.has(name) ? "bad" : "idle", "gone from the catalog")),
  notices(name, store),
  charts(name, store),
];

/** @type {Panel} */
function title(service, store) {
  const { tone = "idle", label = "", since, traffic } = store.conditions.get(service.name) ?? {};
  const { usable, total } = headcount(service.pools);
  // A count of instances would reassure wrongly while requests fail.
  const serving = total ? `${usable} of ${count(total, "instance")} serving` : "no instance in the catalog";
  const summary = service.policy.maintenance || (total && (since || traffic?.errors)) ? label : serving;
  return h("div", { class: "title" }, h("h1", {}, service.name), state(tone, summary), store.canWrite && policyControls(service));
}

/** Says what is wrong with a service, or what was a while ago. @param {string} name @param {import("./store.js").Store} store */
function notices(name, store) {
  const { conditions, problems, history, past } = store;
  const condition = conditions.get(name);
  const others = problems.filter((problem) => problem.service === name && !OUTAGES.has(problem.kind));
  const earlier = !isFailing(condition) && failuresIn(history.timeline(name, past.range)).get(name);
  return [
    condition && condition.causes.length > 0 && h("div", { class: `notice ${condition.tone}` },
      condition.causes.map((cause) => h("p", {}, cause)), condition.since && since(condition.since, history.now)),
    sourceNotices(store),
    others.length > 0 && h("p", { class: "notice" },
      others[0].message, others.length > 1 && quiet(` (and ${count(others.length - 1, "more problem")})`)),
    earlier && h("p", { class: "notice over" }, describeFailure(store, name, earlier)),
  ];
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
