// Keeps the last five minutes of traffic, from the stream's `traffic` events.
// Each event becomes one tick, which covers about a second. The history is lost when the page is closed.

import { sum } from "./format.js";

export const RETENTION_SECONDS = 300;

/** @typedef {{time: number, seconds: number, services: Map<string, PoolTraffic[]>}} Tick */
/** @typedef {ReturnType<typeof summarize>} Summary */

export class History {
  /** @type {Tick[]} */ ticks = [];

  /** @param {Traffic} traffic */
  add({ time, seconds, pools }) {
    /** @type {Tick} */
    const tick = { time: Date.parse(time), seconds, services: new Map() };
    for (const pool of pools) tick.services.set(pool.service, [...(tick.services.get(pool.service) ?? []), pool]);
    this.ticks = [...this.ticks.filter((old) => old.time < tick.time && old.time >= tick.time - RETENTION_SECONDS * 1000), tick];
  }

  /** @param {number} seconds @param {number} end The index of the last tick wanted. */
  window(seconds, end = this.ticks.length - 1) {
    const ticks = this.ticks.slice(Math.max(0, end + 1 - seconds), end + 1);
    return ticks.filter((tick) => tick.time > this.ticks[end].time - seconds * 1000);
  }
}

/**
 * Totals the traffic in `ticks`. Percentiles cannot be added up, so `p50` is the mean of the ticks' medians,
 * weighted by requests, and `p99` is the highest of any tick.
 * @param {Tick[]} ticks @param {string} service @param {string} [pool] Without it, the whole service.
 */
export function summarize(ticks, service, pool) {
  const samples = ticks.flatMap((tick) => tick.services.get(service) ?? [])
    .filter((sample) => pool === undefined || sample.pool === pool);
  const requests = sum(samples.map((sample) => sample.requests));
  return {
    requests,
    rate: requests && requests / sum(ticks.map((tick) => tick.seconds)),
    errors: requests ? (100 * sum(samples.map((sample) => sample.errors))) / requests : null,
    p50: requests ? sum(samples.map((sample) => sample.p50_ms * sample.requests)) / requests : null,
    p99: requests ? Math.max(...samples.map((sample) => sample.p99_ms)) : null,
  };
}
