// Small elements that several panels share: pool labels, share bars, states, sections and tables.
// A pool's color depends only on its name, so the pool looks the same in every panel.

import { h } from "./dom.js";
import { duration, moment, percent } from "./format.js";

/** @typedef {"good" | "warn" | "bad" | "idle"} Tone */

const PRESET_COLORS = new Map([
  ["blue", "#3b7dea"],
  ["green", "#2f9e63"],
  ["yellow", "#d9a514"],
  ["stable", "#7c8799"],
  ["all", "var(--focus)"],
  ["canary", "light-dark(#4b5565, #b8c0cc)"],
  ["", "var(--bad)"],
]);

/** @param {string} pool */
export const isCanary = (pool) => /(^|-)canary$/.test(pool);

/** Sorts pools by name, with the canaries last. @template {{name: string}} P @param {P[]} pools */
export const inOrder = (pools) =>
  [...pools].sort((a, b) => Number(isCanary(a.name)) - Number(isCanary(b.name)) || a.name.localeCompare(b.name));

/** @param {string} pool */
function colorOf(pool) {
  const name = pool.replace(/-canary$/, "");
  const preset = PRESET_COLORS.get(name);
  if (preset) return preset;
  // The lightness is bounded so that navy shows on dark, and ivory on light.
  const named = `oklch(from ${name} clamp(0.52, l, 0.78) c h / 1)`;
  if (/^[a-z]+$/.test(name) && CSS.supports("color", named)) return named;
  const hue = [...name].reduce((hash, letter) => (hash * 131 + letter.charCodeAt(0) * 47) % 360, 0);
  return `oklch(0.65 0.13 ${hue})`;
}

/**
 * Returns the attributes that draw an element in a pool's color. Canaries are striped or dashed.
 * @param {string} pool @param {string} kind @param {string} style
 */
export const paint = (pool, kind, style = "") => ({
  class: isCanary(pool) ? `${kind} canary` : kind,
  style: `--pool: ${colorOf(pool)}; ${style}`,
});

/** @param {string} pool @param {string} label */
export const poolLabel = (pool, label = pool || "no pool") =>
  h("span", { class: "pool" }, h("i", paint(pool, "swatch")), label);

/** @param {{name: string, percent: number}[]} shares */
export function shareBar(shares) {
  const parts = inOrder(shares).filter((share) => share.percent > 0);
  const label = parts.map((share) => `${share.name} ${percent(share.percent)}`).join(", ") || "no traffic";
  return h("span", { class: "bar", role: "img", "aria-label": label, title: label },
    parts.map((share) => h("i", paint(share.name, "swatch", `flex-grow: ${share.percent}`))));
}

/** Pools are named with their service, unless that is `ownService`. @param {Share[]} shares @param {string} ownService */
export const shareList = (shares, ownService) => h("span", { class: "inline" },
  inOrder(shares).filter((share) => share.percent > 0).map(({ service, name, percent: share }) =>
    poolLabel(name, `${service === ownService ? "" : `${service} `}${name} ${percent(share)}`)));

/** @param {Tone} tone @param {string} text @param {string} [title] */
export const state = (tone, text, title) => h("span", { class: `state ${tone}`, title }, text);

/** @param {string} text */
export const badge = (text) => h("span", { class: `badge ${text}` }, text);

/** @param {Child} text */
export const quiet = (text) => h("span", { class: "quiet" }, text);

/** @param {string} text */
export const code = (text) => h("code", {}, text);

/** @param {string} time @param {number} now */
export const since = (time, now) =>
  h("time", { datetime: time }, `since ${moment(time)} (${duration(Math.max(0, now - Date.parse(time)) / 1000)})`);

/** @param {string} name */
export const serviceHash = (name) => `#/services/${encodeURIComponent(name)}`;

/** @param {string} name */
export const serviceLink = (name) => h("a", { href: serviceHash(name) }, name);

/** @param {string} title @param {Child} note @param {Child[]} body */
export const section = (title, note, ...body) =>
  h("section", { "aria-label": title }, h("div", { class: "heading" }, h("h2", {}, title), quiet(note)), body);

/** @typedef {{cells: Child[], note?: Child, tone?: string}} Row A note spans the table, below its row's cells. */

/**
 * A heading that starts with `>` makes its column flush right. Each cell carries its heading as a label, which a
 * narrow screen shows in place of the table's head.
 * @param {string[]} headings @param {(Child[] | Row)[]} rows
 */
export function table(headings, rows) {
  const columns = headings.map((heading) => ({ class: heading.startsWith(">") && "right", "data-label": heading.replace(/^>/, "") }));
  /** @param {Row} row */
  const body = ({ cells, note, tone }) => h("tbody", { class: tone },
    h("tr", {}, cells.map((cell, i) => h("td", columns[i], cell))),
    note && h("tr", { class: "note" }, h("td", { colspan: columns.length }, note)));
  return h("div", { class: "card" }, h("table", {},
    h("thead", {}, h("tr", {}, columns.map((column) => h("th", { class: column.class }, column["data-label"])))),
    rows.map((row) => body(Array.isArray(row) ? { cells: row } : row))));
}
