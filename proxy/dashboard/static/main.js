// The dashboard's entry point. It connects the event stream, the store, the URL and the keyboard to the views.
// An event marks part of the store as stale, the store fetches that part, and the views are redrawn from the store.

import { drawEvents, drawProblems } from "./activity.js";
import { followPointer } from "./charts.js";
import { byId, patch } from "./dom.js";
import { EXPLAIN_HASH, Explainer } from "./explain.js";
import { drawHeader } from "./header.js";
import { ServiceList } from "./list.js";
import { overview } from "./overview.js";
import { serviceView } from "./service.js";
import { Store } from "./store.js";
import { followEvents } from "./stream.js";
import { setCaller } from "./token.js";
import { serviceHash } from "./widgets.js";

const POLL_INTERVAL_MS = 2000;

const store = new Store(redraw);
const list = new ServiceList();
const explainer = new Explainer();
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
    store.connected = !outage;
    store.judge();
    if (store.loaded && !location.hash) openFirstPage();
    const name = selectedService();
    const isOverview = !name && !isExplaining();
    document.title = [isExplaining() ? "Explain" : name, "tagway"].filter(Boolean).join(" · ");
    document.body.classList.toggle("unsure", !store.isCurrent);
    byId("explain").hidden = !isExplaining();
    byId("home").ariaCurrent = isOverview ? "page" : null;
    drawHeader(store, outage);
    patch(byId("overview"), isOverview && overview(store));
    patch(byId("service"), name && serviceView(store, name));
    if (!store.loaded) return;
    if (isOverview && !outage) {
      store.needFleet();
      store.needCertificates();
    }
    list.draw(store, name);
    drawProblems(store, name);
    drawEvents(store.past, name);
  });
}

/** Opens the overview, unless there is only one service, whose own page then says more. */
function openFirstPage() {
  const names = [...store.conditions.keys()];
  location.replace(names.length === 1 ? serviceHash(names[0]) : "#/");
}

function navigate() {
  if (isExplaining()) explainer.show(location.hash.slice(EXPLAIN_HASH.length));
  else store.needRoutes();
  store.past.show(selectedService());
  store.refresh([selectedService()]);
  for (const scroller of document.querySelectorAll("html, .content, main")) scroller.scrollTop = 0;
  redraw();
}

for (const page of ["overview", "service"]) followPointer(byId(page), redraw);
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
    store.past.reload();
  },
  change({ services }) {
    store.changed(services, selectedService());
    explainer.refresh();
  },
  write: ({ service }) => store.past.happened(service),
  policy: ({ service }) => store.past.happened(service),
  rollout: ({ service }) => store.past.happened(service),
  problem({ service }) {
    store.past.happened(service);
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
