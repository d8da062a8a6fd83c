// The page that the dashboard opens on: what is wrong now, what failed a while ago, all traffic, the replicas and the certificates.

import { certificates } from "./certificates.js";
import { charts } from "./charts.js";
import { OUTAGES } from "./condition.js";
import { h } from "./dom.js";
import { count, duration, moment, rate } from "./format.js";
import { ALL_SERVICES, failuresIn } from "./history.js";
import { replicas } from "./replicas.js";
import { code, quiet, section, serviceLink, since, state } from "./widgets.js";

const MAX_ROWS = 20;

/** @typedef {import("./store.js").Store} Store */
/** @typedef {import("./condition.js").Condition} Condition */

/** @param {Store} store @returns {Child} */
export function overview(store) {
  if (!store.loaded) return null;
  const troubled = [...store.conditions].filter(([, { causes }]) => causes.length > 0).sort(worstFirst);
  const panels = [
    headline(store, troubled),
    sourceNotices(store),
    troubled.length > 0 && section("Needs attention", "worst first", rows(troubled, (entry) => troubleRow(store, ...entry))),
    earlierFailures(store),
    charts(ALL_SERVICES, store),
    replicas(store),
    certificates(store),
  ];
  return panels.map((panel) => h("div", {}, panel));
}

/** @param {[string, Condition]} a @param {[string, Condition]} b */
const worstFirst = ([aName, a], [bName, b]) =>
  Number(b.tone === "bad") - Number(a.tone === "bad") || aName.localeCompare(bName);

/** @param {Store} store @param {[string, Condition][]} troubled */
function headline({ conditions, problems, isCurrent }, troubled) {
  const failing = troubled.filter(([, { tone }]) => tone === "bad").length;
  const all = count(conditions.size, "service");
  let title = "No service is failing";
  if (failing > 0) title = `${failing} of ${all} failing`;
  else if (troubled.length > 0) title = `${troubled.length} of ${all} degraded`;
  else if (!isCurrent) title = "This page may be out of date";
  else if (conditions.size === 0) title = "No services yet";
  return [
    h("div", { class: "title" }, h("h1", {}, title), problems.length > 0 && state("warn", count(problems.length, "problem"))),
    conditions.size === 0
      && h("p", {}, "A service appears here once an instance has a tag such as ", code("tagway.route=shop.example.com"), "."),
  ];
}

/** Says which sources are out of reach or late, since all else on the page comes from them. @param {Store} store */
export function sourceNotices({ status, problems }) {
  const down = (status?.sources ?? []).filter((source) => !source.healthy).map(({ name, stale_seconds, error }) =>
    `tagway has not reached ${name} for ${duration(stale_seconds)}, so its instances are as last seen: ${error}`);
  const late = problems.filter((problem) => problem.kind === "source-lagging").map((problem) => problem.message);
  return [...down, ...late].map((text) => h("p", { class: "notice" }, text));
}

/** @template T @param {T[]} entries @param {(entry: T) => Child} row */
const rows = (entries, row) => h("ul", { class: "card rows" }, entries.slice(0, MAX_ROWS).map(row),
  entries.length > MAX_ROWS && h("li", { class: "quiet" }, `And ${count(entries.length - MAX_ROWS, "more service")}.`));

/** @param {Store} store @param {string} name @param {Condition} condition */
function troubleRow({ history }, name, { tone, label, causes, since: began, traffic }) {
  return h("li", { class: tone },
    h("div", { class: "inline" }, serviceLink(name), state(tone, label), traffic.rate ? quiet(rate(traffic.rate)) : null,
      began && since(began, history.now)),
    causes.map((cause) => h("p", {}, cause)));
}

/** Lists the services whose requests failed within the charts' range, and no longer do. @param {Store} store */
function earlierFailures(store) {
  const { history, past, conditions } = store;
  const over = [...failuresIn(history.timeline(ALL_SERVICES, past.range))]
    .filter(([name]) => name !== ALL_SERVICES && !isFailing(conditions.get(name)))
    .sort(([, a], [, b]) => b.last - a.last);
  return over.length > 0 && section("Failed earlier", `in the last ${duration(past.range)}`,
    rows(over, ([name, failure]) => h("li", {}, serviceLink(name), h("p", {}, describeFailure(store, name, failure)))));
}

/** @param {Condition | undefined} condition */
export const isFailing = (condition) => condition?.tone === "bad" || Boolean(condition?.traffic.errors);

/**
 * Puts failures that are over into words, with the problem that was raised for them, if there was one.
 * @param {Store} store @param {string} name @param {{failed: number, last: number}} failure
 */
export function describeFailure({ past, history }, name, { failed, last }) {
  const raised = past.events.findLast(({ service, state, kind, time }) => service === name && state === "raised"
    && OUTAGES.has(kind ?? "") && Date.parse(time) > history.now - past.range * 1000);
  return [
    h("b", {}, `${count(Math.round(failed) || 1, "request")} failed`), `, until about ${moment(last)}.`,
    raised && quiet(` At ${moment(raised.time)}: ${raised.message}`),
  ];
}
