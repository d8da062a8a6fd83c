// The side column: the current problems, and the events of the service that is shown, or of all.

import { OUTAGES } from "./condition.js";
import { byId, h, patch } from "./dom.js";
import { count, moment } from "./format.js";
import { serviceLink, since, state } from "./widgets.js";

const MAX_PROBLEMS = 50;

/** @param {import("./store.js").Store} store @param {string} selected The service whose problems are listed first. */
export function drawProblems({ problems, history, isCurrent, conditions }, selected) {
  const rank = (/** @type {Problem} */ { service, kind }) => 2 * Number(service === selected) + Number(OUTAGES.has(kind));
  const items = problems.toSorted((a, b) => rank(b) - rank(a)).slice(0, MAX_PROBLEMS).map((problem) => h("li", {},
    h("div", { class: "inline" }, state(problemTone(problem.kind), problem.kind), problem.service && serviceLink(problem.service)),
    h("p", {}, problem.instance && `${problem.instance}: `, problem.message),
    problem.since && since(problem.since, history.now)));
  const more = problems.length - items.length;
  const isWell = isCurrent && [...conditions.values()].every(({ causes }) => causes.length === 0);
  patch(byId("problems"), h("h2", {}, "Problems"), h("ul", {}, items),
    problems.length === 0 && h("p", { class: "quiet" }, isWell ? "Nothing needs fixing." : "None has been raised so far."),
    more > 0 && h("p", { class: "quiet" }, `And ${count(more, "more problem")}: tagway problems lists them all.`));
}

/** @param {string} kind */
const problemTone = (kind) => (OUTAGES.has(kind) ? "bad" : "warn");

/** @param {import("./past.js").Past} past @param {string} selected */
export function drawEvents({ events, warnings, loaded }, selected) {
  patch(byId("events"), h("h2", {}, selected ? `Events of ${selected}` : "Events"),
    h("div", {}, warnings.map((warning) => h("p", { class: "quiet caveat" }, warning))),
    h("ul", {}, events.toReversed().map((event) => eventItem(event, selected))),
    loaded && events.length === 0 && h("p", { class: "quiet" }, "None is on record."));
}

/** The message of a write names its author and the old value. @param {HistoryEvent} event @param {string} selected */
function eventItem(event, selected) {
  const { time, service, message, client, replica } = event;
  return h("li", {},
    h("div", { class: "inline" }, eventLabel(event), service !== selected && service && serviceLink(service),
      h("time", { datetime: time }, moment(time))),
    h("p", {}, message),
    client && h("p", {}, `From ${client}`, replica && `, at ${replica}`));
}

/** @param {HistoryEvent} event */
function eventLabel({ event, state: change, kind = "", action }) {
  if (event === "problem") return change === "raised" ? state(problemTone(kind), kind) : state("idle", `${kind} cleared`);
  if (event === "ejection") return state("bad", "ejection");
  if (change === "critical" || change === "failed") return state("bad", `${event} ${change}`);
  return h("b", {}, event === "write" ? action : [event, change].filter(Boolean).join(" "));
}
