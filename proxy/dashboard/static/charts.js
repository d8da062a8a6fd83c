// The Traffic panel: charts of request rate, errors and latency, with a line for each pool.
// Times when requests failed are shaded, and changes are marked, so that a cause stands beside its effect.

import { h, svg } from "./dom.js";
import { clock, duration, millis, percent, rate } from "./format.js";
import { ALL_SERVICES, slice, summarize } from "./history.js";
import { RANGES } from "./past.js";
import { inOrder, paint, poolLabel, quiet, section } from "./widgets.js";

const MAX_POINTS = 120;
const STEPS_MS = [2000, 5000, 10_000, 30_000];
const MIN_SPAN_MS = 60_000;
/** A busy service always has a few errors, so a period is shaded only from this percentage. */
const SHADED_PERCENT = 1;
/** The events that may explain a turn in the traffic. */
const MARKED_EVENTS = ["write", "policy", "rollout", "instance", "start", "stop"];

/** @typedef {import("./history.js").Summary} Summary */
/** @typedef {{title: string, field: "rate" | "errors" | "p99", format: (value: number) => string}} Measure */
/** @typedef {ReturnType<typeof plot>} Plot */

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
    const box = target instanceof SVGElement ? target.closest("svg")?.getBoundingClientRect() : undefined;
    if (!box && pointer === undefined) return;
    pointer = box && (clientX - box.left) / box.width;
    redraw();
  };
}

/** @param {string} service @param {import("./store.js").Store} store @returns {Child} */
export function charts(service, { history, past }) {
  const ranges = h("span", { class: "choice", role: "radiogroup", "aria-label": "Range" }, RANGES.map((value) => h("label", {},
    h("input", { type: "radio", name: "range", value, checked: value === past.range, onclick: () => past.setRange(value) }),
    duration(value))));
  const ticks = history.timeline(service, past.range);
  if (!ticks.some((tick) => tick.services.has(service))) {
    return section("Traffic", [past.loaded && `no requests in the last ${duration(past.range)}`, ranges]);
  }
  const data = plot(service, ticks, past.events);
  const { from, to } = data.periods[data.cursor];
  const pointedAt = pointer !== undefined && data.marks.findLast(({ time }) => time > from - data.step && time <= to + data.step);
  return section("Traffic", ["on this replica", ranges],
    h("div", { class: "charts" }, MEASURES.map((measure) => chart(measure, data))),
    h("p", { class: "key" }, pointedAt ? `${clock(pointedAt.time)} ${pointedAt.message}`
      : [h("i", { class: "failed" }), `${SHADED_PERCENT}% or more failed`, h("i", { class: "changed" }), "a change"]));
}

/**
 * Divides the ticks into periods of one length, and sums up each pool in each period.
 * @param {string} service @param {import("./history.js").Tick[]} ticks @param {HistoryEvent[]} events
 */
function plot(service, ticks, events) {
  const end = ticks[ticks.length - 1].end;
  const start = Math.min(ticks[0].start, end - MIN_SPAN_MS);
  const step = STEPS_MS.find((step) => step * MAX_POINTS >= end - start) ?? STEPS_MS[STEPS_MS.length - 1];
  /** @param {number} time */
  const x = (time) => Math.max(0, (100 * (time - start)) / (end - start));
  // Periods lie on the clock's own marks, so that a line keeps its shape as it moves. The last one ends now.
  /** @type {{from: number, to: number, ticks: typeof ticks}[]} */
  const periods = [];
  for (let next = Math.ceil(start / step) * step; next < end + step; next += step) {
    const to = Math.min(next, end);
    periods.push({ from: to - step, to, ticks: slice(ticks, to - step, to) });
  }
  const seen = new Set(ticks.flatMap((tick) => tick.services.get(service) ?? []).map((sample) => sample.pool));
  return {
    start, end, step, x, periods,
    isTotal: service === ALL_SERVICES,
    cursor: Math.max(0, periods.findLastIndex(({ from }) => x(from) <= 100 * (pointer ?? 1))),
    series: inOrder([...seen].map((name) => ({ name })))
      .map(({ name: pool }) => ({ pool, points: periods.map((period) => summarize(period.ticks, service, pool)) })),
    failures: periods.filter((period) => (summarize(period.ticks, service).errors ?? 0) >= SHADED_PERCENT),
    marks: events.filter(({ event }) => MARKED_EVENTS.includes(event))
      .map(({ time, message }) => ({ time: Date.parse(time), message })).filter(({ time }) => time >= start && time <= end),
  };
}

/** @param {Measure} measure @param {Plot} plot */
function chart({ title, field, format }, { start, end, x, periods, isTotal, cursor, series, failures, marks }) {
  const peak = Math.max(0, ...series.flatMap(({ points }) => points.map((point) => point[field] ?? 0)));
  // Rounding may put a share a hair above 100%.
  const top = roundUp(Math.max(1, Number(peak.toPrecision(6))));
  /** @param {number} time */
  const at = (time) => x(time).toFixed(2);

  /** A point with no neighbor is drawn as a dot. @param {Summary[]} points */
  const path = (points) => points.map((point, i) => {
    const value = point[field];
    if (value === null) return "";
    const place = `${at(periods[i].to)} ${(100 - (100 * value) / top).toFixed(2)}`;
    return i > 0 && points[i - 1][field] !== null ? `L${place}` : `M${place}h0`;
  }).join("");

  const legend = series.map(({ pool, points }) => {
    const value = points[cursor][field];
    return h("span", {}, poolLabel(pool, isTotal ? "all services" : undefined), quiet(value === null ? "–" : format(value)));
  });
  const description = `${title} from ${clock(start)} to ${clock(end)}, with a peak of ${format(peak)}`;
  return h("figure", { class: "card" },
    h("figcaption", {}, title, pointer === undefined ? h("span", {}, `peak ${format(peak)}`) : h("b", {}, clock(periods[cursor].to))),
    h("div", { class: "scale" }, [top, top / 2, 0].map((value) => h("span", {}, format(value)))),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": description },
      svg("path", { class: "failed", d: failures.map(({ from, to }) => `M${at(from)} 0H${at(to)}V100H${at(from)}Z`).join("") }),
      svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
      svg("path", { class: "changed", d: marks.map(({ time }) => `M${at(time)} -6V100`).join("") }),
      svg("path", { class: "cursor", d: pointer === undefined ? "" : `M${at(periods[cursor].to)} 0V100` }),
      series.map(({ pool, points }) => svg("path", { ...paint(pool, "line"), d: path(points) }))),
    h("div", { class: "times" }, h("span", {}, clock(start)), h("span", {}, clock(end))),
    h("div", { class: "legend" }, legend));
}

/** Rounds up to a number whose half is round too, for the top of the scale. @param {number} value */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 4, 6, 8].find((step) => step * power >= value) ?? 10);
}
