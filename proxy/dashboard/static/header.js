// The page's header: the proxy's readiness, its sources and its number of problems.
// While the event stream or a read is failing, a notice says that the page may be out of date.

import { verdict } from "./condition.js";
import { byId, h, patch } from "./dom.js";
import { clock } from "./format.js";
import { sourceState } from "./replicas.js";
import { tokenControls } from "./token.js";
import { quiet, state } from "./widgets.js";

/** @typedef {{since: number, cause: string}} Outage */

/** @param {import("./store.js").Store} store @param {Outage | undefined} outage */
export function drawHeader(store, outage) {
  const { status, failure } = store;
  // Before the first load, nothing on the page can be out of date.
  const caveat = status ? " What you see may be out of date." : "";
  const notice = outage
    ? `${status ? `No live updates since ${clock(outage.since)}` : "Not connected yet"}: ${outage.cause}.${caveat} Reconnecting…`
    : failure && `A read failed: ${failure}.${caveat} Trying again…`;
  patch(byId("offline"), notice);
  document.body.classList.toggle("stale", Boolean(notice));
  if (!status) return;
  if (outage) return patch(byId("status"), state("bad", "Disconnected"), tokenControls());
  patch(byId("status"),
    status.ready ? state("good", "Ready") : state("bad", "Not ready"),
    status.sources.map(sourceState),
    h("button", { class: "plain", onclick: () => byId("problems").focus() }, state(...verdict(store))),
    quiet(`v${status.version}`),
    tokenControls());
}
