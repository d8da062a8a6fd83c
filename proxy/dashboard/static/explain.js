// The Explain view, which shows where a request would go, and why.
// The request's description is kept in the page's URL, so that a link to it can be shared.

import { call } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { cause } from "./format.js";
import { badge, code, poolLabel, quiet, section, serviceLink, shareList, state, table } from "./widgets.js";

export const EXPLAIN_HASH = "#/explain?";
/** An ejection changes an explanation with no event, so the one on the page is also read again at intervals. */
const REFRESH_INTERVAL_MS = 2000;

export class Explainer {
  #form = /** @type {HTMLFormElement} */ (byId("question"));
  #box = /** @type {HTMLInputElement} */ (byId("ask-url"));
  /** @type {URLSearchParams | undefined} */ #question;
  #isReading = false;
  #isStale = false;

  constructor() {
    byId("ask").onsubmit = (event) => this.#submit(event, [["url", this.#box.value.trim()]]);
    this.#form.onsubmit = (event) => this.#submit(event, [...new FormData(this.#form)]
      .flatMap(([name, text]) => String(text).split("\n").map((line) => [name, line.trim()])));
    setInterval(() => document.hidden || this.refresh(), REFRESH_INTERVAL_MS);
  }

  focus() {
    this.#box.focus();
    this.#box.select();
  }

  /** @param {Event} event @param {string[][]} fields */
  #submit(event, fields) {
    event.preventDefault();
    const query = new URLSearchParams(fields.filter(([, value]) => value)).toString();
    if (location.hash === EXPLAIN_HASH + query) this.show(query);
    else location.hash = EXPLAIN_HASH + query;
  }

  /** @param {string} query */
  show(query) {
    const params = new URLSearchParams(query);
    for (const field of this.#form.querySelectorAll("input, textarea")) {
      const input = /** @type {HTMLInputElement} */ (field);
      input.value = params.getAll(input.name).join("\n");
    }
    this.#question = params;
    this.refresh();
  }

  /** Asks the question on the page again, one request at a time. Whatever is being typed into the form stays. */
  async refresh() {
    if (!this.#question || !location.hash.startsWith(EXPLAIN_HASH)) return;
    this.#isStale = true;
    if (this.#isReading) return;
    this.#isReading = true;
    while (this.#isStale) {
      this.#isStale = false;
      /** @type {URLSearchParams} */
      const question = this.#question;
      const view = await call(`explain?${question}`)
        .then(explanationView).catch((error) => h("p", { class: "refusal" }, cause(error)));
      // A slow response must not be shown under a newer question.
      if (question === this.#question) patch(byId("answer"), view);
    }
    this.#isReading = false;
  }
}

/** @param {Explanation} explanation @returns {Child} */
function explanationView({ outcome, causes, listener, route, pools, sticky_pool, filters, instances, near_misses }) {
  const ownService = pools[0]?.service ?? "";
  return [
    h("p", { class: "outcome" }, outcome),
    causes.length > 0 && section("Likely causes", "", table(["Cause"], causes.map((text) => [text]))),
    route && section("Route", sticky_pool && `this user sticks to ${sticky_pool}`,
      table(["Route", "Goes to", "Listener", "Declared by"], [[
        code(route.route), route.action === "forward" ? shareList(pools, ownService) : route.action, listener, code(route.origin),
      ]])),
    filters.length > 0 && section("Filters", "in order", table(["Filter", "Kind", "From"],
      filters.map(({ name, kind, guard, from }) => [h("span", { class: "inline" }, name, guard && badge("guard")), kind, from]))),
    instances.length > 0 && section("Instances", "", table(["Instance", "Service", "Pool", "Address", "State", "Why"],
      instances.map((instance) => [
        h("b", {}, instance.id), serviceLink(instance.service), poolLabel(instance.pool), code(instance.address),
        instance.in ? state("good", "in") : state("idle", "out"), instance.reason,
      ]))),
    near_misses.length > 0 && section("Near misses", "", table(["Route", "Why it lost", "Listener", "Declared by"],
      near_misses.map((miss) => [code(miss.route), miss.reason, miss.listener, quiet(code(miss.origin))]))),
  ];
}
