// The list of services, with its filter and its keyboard navigation.
// Failing services come first.
// The list may be long, so each service keeps its row, which is redrawn only when its content has changed.

import { byId, h, patch } from "./dom.js";
import { count, rate } from "./format.js";
import { quiet, serviceHash, shareBar, state } from "./widgets.js";

/** @typedef {import("./condition.js").Condition} Condition */

const SIDE_BY_SIDE = matchMedia("(width >= 900px)");

export class ServiceList {
  /** @type {Map<string, {link: HTMLAnchorElement, shown: string}>} */ #rows = new Map();
  #list = byId("services");
  #filter = /** @type {HTMLInputElement} */ (byId("filter"));
  #selected = "";
  #order = "";

  constructor() {
    this.#filter.oninput = () => this.#applyFilter();
    this.#filter.onkeydown = this.#list.onkeydown = (event) => this.#onKey(event);
  }

  focusFilter() {
    this.#filter.focus();
    this.#filter.select();
  }

  /** @param {import("./store.js").Store} store @param {string} selected */
  draw({ services, conditions }, selected) {
    this.#syncRows(conditions);
    for (const [name, row] of this.#rows) {
      const facts = rowFacts(services.get(name), /** @type {Condition} */ (conditions.get(name)));
      const shown = JSON.stringify(facts);
      if (shown !== row.shown) patch(row.link, rowContent(name, facts));
      row.shown = shown;
    }
    this.#select(selected);
    this.#applyFilter();
  }

  /** @param {Map<string, Condition>} conditions */
  #syncRows(conditions) {
    const isFailing = (/** @type {string} */ name) => Number(conditions.get(name)?.tone === "bad");
    const names = [...conditions.keys()].sort().sort((a, b) => isFailing(b) - isFailing(a));
    const order = JSON.stringify(names);
    if (order === this.#order) return;
    this.#order = order;
    for (const [name, { link }] of this.#rows) {
      if (conditions.has(name)) continue;
      link.remove();
      this.#rows.delete(name);
    }
    const focused = document.activeElement;
    let next = this.#list.firstElementChild;
    for (const name of names) {
      const row = this.#rows.get(name) ?? { link: h("a", { href: serviceHash(name), tabindex: -1 }), shown: "" };
      this.#rows.set(name, row);
      if (row.link === next) next = next.nextElementSibling;
      else this.#list.insertBefore(row.link, next);
    }
    // A row that is moved loses the focus.
    if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true });
  }

  /** @param {string} name */
  #select(name) {
    const link = this.#rows.get(name)?.link;
    if (link?.ariaCurrent) return;
    this.#rows.get(this.#selected)?.link.removeAttribute("aria-current");
    this.#selected = name;
    link?.setAttribute("aria-current", "page");
    // On a narrow screen the list is below the page, which must not scroll away.
    if (SIDE_BY_SIDE.matches) link?.scrollIntoView({ block: "nearest" });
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

/** @param {Service | undefined} service @param {Condition} condition */
const rowFacts = (service, { tone, label, traffic }) => ({
  shares: service?.pools.map(({ name, percent }) => ({ name, percent })) ?? [],
  tone,
  label,
  rate: traffic.rate ? rate(traffic.rate) : "",
  rollout: service?.rollout && rolloutBadge(service.rollout),
});

/** @param {Rollout} rollout */
function rolloutBadge({ phase, live, step, steps }) {
  if (phase === "failed") return { phase, text: "rollout failed" };
  return live && { phase, text: `${phase === "running" ? "rollout" : phase} ${step}/${steps.length}` };
}

/** @param {string} name @param {ReturnType<typeof rowFacts>} facts */
const rowContent = (name, { shares, tone, label, rate, rollout }) => [
  h("span", { class: "name" }, h("b", { title: name }, name), rollout && h("span", { class: `badge ${rollout.phase}` }, rollout.text)),
  quiet(rate),
  shareBar(shares),
  tone === "good" ? quiet(label) : state(tone, label),
];
