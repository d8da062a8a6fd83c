// The Traffic panel: charts of request rate, errors and latency, with a line for each pool.
// The data is the history that this page has gathered, so the charts start empty.

import { h, svg } from "./dom.js";
import { clock, millis, percent, rate } from "./format.js";
import { summarize } from "./history.js";
import { inOrder, paint, poolLabel, quiet, section } from "./widgets.js";

const SMOOTHING_SECONDS = 10;
const MIN_SPAN_MS = 60_000;
/** Points that are further apart than this are not joined by a line. */
const GAP_MS = 5000;

/** @typedef {import("./history.js").Summary} Summary */
/** @typedef {{pool: string, points: Summary[]}} Series */
/** @typedef {{title: string, field: "rate" | "errors" | "p50" | "p99", format: (value: number) => string}} Measure */

/** @type {Measure[]} */
const MEASURES = [
  { title: "Requests", field: "rate", format: rate },
  { title: "Errors", field: "errors", format: percent },
  { title: "Latency, p99", field: "p99", format: millis },
];

/** How far along a chart the pointer is, from 0 to 1. All charts show that moment. @type {number | undefined} */
let pointer;

/** @param {HTMLElement} area @param {() => void} redraw */
export function followPointer(area, redraw) {
  area.onpointermove = area.onpointerleave = ({ target, clientX }) => {
    const plot = target instanceof SVGElement ? target.closest("svg")?.getBoundingClientRect() : undefined;
    if (!plot && pointer === undefined) return;
    pointer = plot && (clientX - plot.left) / plot.width;
    redraw();
  };
}

/** @type {import("./service.js").Panel} */
export function charts({ name }, { history }) {
  const times = history.ticks.map((tick) => tick.time);
  const windows = times.map((_, index) => history.window(SMOOTHING_SECONDS, index));
  const seen = new Set(history.ticks.flatMap((tick) => tick.services.get(name) ?? []).map((sample) => sample.pool));
  const series = inOrder([...seen].map((name) => ({ name })))
    .map(({ name: pool }) => ({ pool, points: windows.map((ticks) => summarize(ticks, name, pool)) }));
  if (series.length === 0) return section("Traffic", "No requests since this page was opened.");
  return section("Traffic", `each point covers ${SMOOTHING_SECONDS} s`,
    h("div", { class: "charts" }, MEASURES.map((measure) => chart(measure, times, series))));
}

/** @param {Measure} measure @param {number[]} times @param {Series[]} series */
function chart({ title, field, format }, times, series) {
  const end = times[times.length - 1];
  const span = Math.max(end - times[0], MIN_SPAN_MS);
  const xs = times.map((time) => 100 - (100 * (end - time)) / span);
  const cursor = Math.max(0, xs.findLastIndex((x) => x <= 100 * (pointer ?? 1)));
  const top = roundUp(Math.max(1, ...series.flatMap(({ points }) => points.map((point) => point[field] ?? 0))));

  /** @param {Summary[]} points */
  const path = (points) => points.map((point, i) => {
    const value = point[field];
    if (value === null) return "";
    const joined = i > 0 && points[i - 1][field] !== null && times[i] - times[i - 1] < GAP_MS;
    return `${joined ? "L" : "M"}${xs[i].toFixed(2)} ${(100 - (100 * value) / top).toFixed(2)}`;
  }).join("");

  const legend = series.map(({ pool, points }) => {
    const value = points[cursor][field];
    return h("span", {}, poolLabel(pool), quiet(value === null ? "–" : format(value)));
  });
  return h("figure", { class: "card" },
    h("figcaption", {}, title, pointer !== undefined && h("b", {}, clock(times[cursor]))),
    h("div", { class: "scale" }, [top, top / 2, 0].map((value) => h("span", {}, format(value)))),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": `${title} by pool` },
      svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
      svg("path", { class: "cursor", d: pointer === undefined ? "" : `M${xs[cursor]} 0V100` }),
      series.map(({ pool, points }) => svg("path", { ...paint(pool, "line"), d: path(points) }))),
    h("div", { class: "times" }, h("span", {}, clock(end - span)), h("span", {}, clock(end))),
    h("div", { class: "legend" }, legend));
}

/** Rounds up to a number whose half is round too, for the top of the scale. @param {number} value */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}
