// The side column: the current problems, and the events since the page was opened.
// main.js redraws the problems from the store, and adds each event as the stream delivers it.

import { byId, h, patch } from "./dom.js";
import { clock, count } from "./format.js";
import { quiet, serviceLink, state } from "./widgets.js";

const MAX_PROBLEMS = 50;
const MAX_EVENTS = 50;

/** @param {Problem[]} problems @param {string} selected The service whose problems are listed first. */
export function drawProblems(problems, selected) {
  const sorted = [...problems].sort((a, b) => Number(b.service === selected) - Number(a.service === selected));
  const items = sorted.slice(0, MAX_PROBLEMS).map(({ kind, service, instance, message }) => h("li", {},
    h("div", { class: "inline" }, state("warn", kind), service && serviceLink(service), instance && quiet(instance)),
    h("p", {}, message)));
  const more = problems.length - items.length;
  patch(byId("problems"), h("h2", {}, "Problems"), h("ul", {}, items),
    problems.length === 0 && h("p", { class: "quiet" }, "Nothing needs fixing."),
    more > 0 && h("p", { class: "quiet" }, `And ${count(more, "more problem")}: tagway problems lists them all.`));
}

/** The most recent events, newest first. */
export class EventLog {
  #list = h("ul");
  #none = h("p", { class: "quiet" }, "None since this page was opened.");

  constructor() {
    byId("events").append(h("h2", {}, "Recent events"), this.#list, this.#none);
  }

  /** @param {{time: string, service?: string}} event @param {Child} what @param {Child} detail */
  add({ time, service }, what, detail) {
    this.#none.remove();
    this.#list.prepend(h("li", {},
      h("div", { class: "inline" }, h("b", {}, what), service && serviceLink(service), h("time", { datetime: time }, clock(time))),
      h("div", { class: "detail" }, detail)));
    this.#list.children[MAX_EVENTS]?.remove();
  }
}
