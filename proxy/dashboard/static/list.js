// The list of services, with its filter and its keyboard navigation.
// The list may be long, so each service keeps its row, which is redrawn only when its content has changed.

import { byId, h, patch } from "./dom.js";
import { count, percent, rate, sum } from "./format.js";
import { summarize } from "./history.js";
import { badge, quiet, serviceHash, shareBar, state } from "./widgets.js";

const RATE_SECONDS = 10;

export class ServiceList {
  /** @type {Map<string, {link: HTMLAnchorElement, shown: string}>} */ #rows = new Map();
  #list = byId("services");
  #filter = /** @type {HTMLInputElement} */ (byId("filter"));
  #selected = "";

  constructor() {
    this.#filter.oninput = () => this.#applyFilter();
    this.#filter.onkeydown = this.#list.onkeydown = (event) => this.#onKey(event);
  }

  focusFilter() {
    this.#filter.focus();
    this.#filter.select();
  }

  /** @param {import("./store.js").Store} store @param {string} selected */
  draw({ services, problems, history }, selected) {
    this.#syncRows(services);
    const ticks = history.window(RATE_SECONDS);
    const withProblems = new Set(problems.map((problem) => problem.service));
    for (const [name, row] of this.#rows) {
      const service = /** @type {Service} */ (services.get(name));
      const facts = rowFacts(service, summarize(ticks, name), withProblems.has(name));
      const shown = JSON.stringify(facts);
      if (shown !== row.shown) patch(row.link, rowContent(name, facts));
      row.shown = shown;
    }
    this.#select(selected);
    this.#applyFilter();
  }

  /** @param {Map<string, Service>} services */
  #syncRows(services) {
    for (const [name, { link }] of this.#rows) {
      if (services.has(name)) continue;
      link.remove();
      this.#rows.delete(name);
    }
    if (this.#rows.size === services.size) return;
    /** @type {Element | null} */
    let next = null;
    for (const name of [...services.keys()].sort().reverse()) {
      const row = this.#rows.get(name) ?? { link: h("a", { href: serviceHash(name), tabindex: -1 }), shown: "" };
      if (!row.link.isConnected) this.#list.insertBefore(row.link, next);
      this.#rows.set(name, row);
      next = row.link;
    }
  }

  /** @param {string} name */
  #select(name) {
    const link = this.#rows.get(name)?.link;
    if (link?.ariaCurrent) return;
    this.#rows.get(this.#selected)?.link.removeAttribute("aria-current");
    this.#selected = name;
    link?.setAttribute("aria-current", "page");
    link?.scrollIntoView({ block: "nearest" });
  }

  #applyFilter() {
    const words = this.#filter.value.toLowerCase().split(/\s+/);
    for (const [name, { link }] of this.#rows) {
      link.toggleAttribute("hidden", !words.every((word) => name.toLowerCase().includes(word)));
    }
    const [links, all] = [this.#visible(), count(this.#rows.size, "service")];
    patch(byId("count"), links.length === this.#rows.size ? all : `${links.length} of ${all}`);
    // The whole list is a single stop for the Tab key, and the arrow keys move within it.
    const stop = links.find((link) => link.ariaCurrent) ?? links[0];
    if (!stop || stop.tabIndex === 0) return;
    this.#list.querySelector('[tabindex="0"]')?.setAttribute("tabindex", "-1");
    stop.tabIndex = 0;
  }

  #visible() {
    return /** @type {HTMLAnchorElement[]} */ ([...this.#list.querySelectorAll("a:not([hidden])")]);
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const links = this.#visible();
    const at = links.findIndex((link) => link === event.target);
    /** @type {Record<string, number | undefined>} */
    const moves = at < 0
      ? { ArrowDown: 0, Enter: 0 }
      : { ArrowDown: at + 1, ArrowUp: at - 1, PageDown: at + 10, PageUp: Math.max(at - 10, 0), Home: 0, End: Infinity };
    const to = moves[event.key];
    if (to === undefined) return;
    event.preventDefault();
    if (to < 0) return this.focusFilter();
    const link = links[Math.min(to, links.length - 1)];
    if (!link) return;
    link.focus();
    location.replace(link.href);
  }
}

/** @param {Service} service @param {import("./history.js").Summary} traffic @param {boolean} hasProblem */
function rowFacts({ pools, rollout }, traffic, hasProblem) {
  return {
    shares: pools.map(({ name, percent }) => ({ name, percent })),
    serving: sum(pools.map((pool) => pool.serving)),
    total: sum(pools.map((pool) => pool.instances.length)),
    rate: traffic.rate ? rate(traffic.rate) : "",
    errors: traffic.errors ? percent(traffic.errors) : "",
    hasProblem,
    rolloutBadge: rollout?.live ? `rollout ${rollout.step}/${rollout.steps.length}` : rollout?.phase === "failed" && "rollout failed",
  };
}

/** @param {string} name @param {ReturnType<typeof rowFacts>} facts */
function rowContent(name, { shares, serving, total, rate, errors, hasProblem, rolloutBadge }) {
  const up = `${serving}/${total} up`;
  let note = quiet(up);
  if (serving === 0) note = state("bad", up);
  else if (errors) note = state("bad", `${errors} errors`);
  else if (hasProblem) note = state("warn", "problem");
  else if (serving < total) note = state("warn", up);
  return [h("span", { class: "name" }, h("b", { title: name }, name), rolloutBadge && badge(rolloutBadge)), quiet(rate), shareBar(shares), note];
}
