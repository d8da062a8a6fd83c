// The dashboard's entry point. It connects the event stream, the store, the URL and the keyboard to the views.
// An event marks part of the store as stale, the store fetches that part, and the views are redrawn from the store.

import { drawProblems, EventLog } from "./activity.js";
import { followPointer } from "./charts.js";
import { byId, h, patch } from "./dom.js";
import { EXPLAIN_HASH, Explainer } from "./explain.js";
import { drawHeader } from "./header.js";
import { ServiceList } from "./list.js";
import { describePolicy } from "./pools.js";
import { TONES } from "./rollout.js";
import { serviceView } from "./service.js";
import { Store } from "./store.js";
import { followEvents } from "./stream.js";
import { setCaller } from "./token.js";
import { serviceHash, state } from "./widgets.js";

const POLL_INTERVAL_MS = 2000;

const store = new Store(redraw);
const list = new ServiceList();
const explainer = new Explainer();
const log = new EventLog();
/** @type {import("./header.js").Outage | undefined} */
let outage;
let frame = 0;

const isExplaining = () => location.hash.startsWith(EXPLAIN_HASH);

/** Returns the service that the URL names, or an empty string. */
function selectedService() {
  const prefix = serviceHash("");
  const name = location.hash.startsWith(prefix) ? location.hash.slice(prefix.length) : "";
  try {
    return decodeURIComponent(name);
  } catch {
    return name;
  }
}

/** Redraws the page at most once a frame, and not at all in a hidden tab. */
function redraw() {
  frame ||= requestAnimationFrame(() => {
    frame = 0;
    if (!selectedService() && !isExplaining() && store.services.size > 0) {
      location.replace(serviceHash([...store.services.keys()].sort()[0]));
    }
    const name = selectedService();
    document.title = [isExplaining() ? "Explain" : name, "tagway"].filter(Boolean).join(" · ");
    byId("explain").hidden = !isExplaining();
    drawHeader(store, outage);
    patch(byId("service"), !isExplaining() && serviceView(store, name));
    if (!store.loaded) return;
    list.draw(store, name);
    drawProblems(store.problems, name);
  });
}

function navigate() {
  if (isExplaining()) explainer.show(location.hash.slice(EXPLAIN_HASH.length));
  else store.needRoutes();
  redraw();
}

followPointer(byId("service"), redraw);
addEventListener("hashchange", navigate);
addEventListener("keydown", (event) => {
  const busy = event.target instanceof Element && event.target.closest("input, textarea, dialog");
  if (busy || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "/") list.focusFilter();
  else if (event.key === "e") explainer.focus();
  else return;
  event.preventDefault();
});
setInterval(() => {
  const hasStarted = store.loaded || store.failure;
  if (hasStarted && !outage && !document.hidden) store.poll(selectedService());
}, POLL_INTERVAL_MS);

followEvents({
  hello(hello) {
    outage = undefined;
    setCaller(hello);
    store.canWrite = hello.can_write;
    explainer.refresh();
    store.changed(null, selectedService());
    if (!store.loaded) navigate();
  },
  change({ services }) {
    store.changed(services, selectedService());
    explainer.refresh();
  },
  write: (event) => log.add(event, event.action, [event.detail, h("div", {}, `from ${event.client}`)]),
  policy: (event) => log.add(event, "policy", describePolicy(event.policy)),
  rollout: (event) => log.add(event, state(TONES[event.phase], `rollout ${event.phase}`), event.reason),
  problem(event) {
    log.add(event, state(event.state === "raised" ? "warn" : "good", `${event.kind} ${event.state}`), event.message);
    store.problemsChanged();
  },
  traffic(event) {
    store.history.add(event);
    if (!document.hidden) store.followRollout(selectedService());
    redraw();
  },
}, (cause) => {
  outage = { since: outage?.since ?? Date.now(), cause };
  redraw();
});
