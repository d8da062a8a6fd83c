// Keeps traffic over time: the stream's `traffic` events, and the periods that the server recorded before them.
// Both become ticks. The page reads them as one timeline, in which each moment is counted once.

import { sum } from "./format.js";

/** The name under which a tick holds the total of all services. */
export const ALL_SERVICES = "";
/** Older traffic comes from the server's record, which is read again well within this time. */
const LIVE_RETENTION_MS = 120_000;

/**
 * The traffic between two times. In a tick that has been cut short, `share` is the part of its counts that is left.
 * @typedef {{start: number, end: number, share: number, services: Map<string, PoolTraffic[]>}} Tick
 */
/** @typedef {ReturnType<typeof summarize>} Summary */

export class History {
  /** The stream's ticks, which have every service. @type {Tick[]} */ live = [];
  /** The server's ticks, which have only the service that was asked for, or all. @type {Tick[]} */ #recorded = [];
  #recordedService = ALL_SERVICES;

  /** The present by the server's clock, which the browser's may differ from. */
  get now() {
    return Math.max(this.live.at(-1)?.end ?? 0, this.#recorded.at(-1)?.end ?? 0) || Date.now();
  }

  /** @param {Traffic} traffic */
  add(traffic) {
    const tick = toTick(traffic);
    this.live = [...slice(this.live, tick.end - LIVE_RETENTION_MS, tick.start), tick];
  }

  /** @param {string} service @param {Traffic[]} periods */
  setRecorded(service, periods) {
    this.#recordedService = service;
    this.#recorded = periods.map(toTick);
  }

  /** Returns the recorded ticks, and the live ones from where those end. @param {string} service @param {number} seconds */
  timeline(service, seconds) {
    const recorded = service === this.#recordedService ? this.#recorded : [];
    const joined = [...recorded, ...slice(this.live, recorded.at(-1)?.end ?? 0, Infinity)];
    return slice(withQuietTimes(joined), this.now - seconds * 1000, Infinity);
  }
}

/** Adds an empty tick for each time that had no requests, which the server leaves out. @param {Tick[]} ticks @returns {Tick[]} */
const withQuietTimes = (ticks) => ticks.flatMap((tick, index) => {
  const start = ticks[index - 1]?.end ?? tick.start;
  return start < tick.start ? [{ start, end: tick.start, share: 1, services: new Map() }, tick] : tick;
});

/** @param {Traffic} traffic @returns {Tick} */
function toTick({ time, seconds, pools }) {
  const end = Date.parse(time);
  /** @type {Tick} */
  const tick = { start: end - seconds * 1000, end, share: 1, services: new Map() };
  for (const pool of pools) tick.services.set(pool.service, [...(tick.services.get(pool.service) ?? []), pool]);
  if (pools.length > 0) tick.services.set(ALL_SERVICES, [{ service: ALL_SERVICES, pool: "all", ...merge(pools) }]);
  return tick;
}

/**
 * Returns the ticks between two times. A tick that crosses either time is cut, and keeps its counts in proportion.
 * @param {Tick[]} ticks @param {number} from @param {number} to @returns {Tick[]}
 */
export function slice(ticks, from, to) {
  return ticks.filter((tick) => tick.end > from && tick.start < to && tick.end > tick.start).map((tick) => {
    const [start, end] = [Math.max(tick.start, from), Math.min(tick.end, to)];
    return { ...tick, start, end, share: (tick.share * (end - start)) / (tick.end - tick.start) };
  });
}

/**
 * Adds samples up. Percentiles cannot be added, so p50 is the mean of the samples' medians, weighted by requests,
 * and p99 is the highest of any sample.
 * @param {PoolTraffic[]} samples
 */
function merge(samples) {
  const requests = sum(samples.map((sample) => sample.requests));
  return {
    requests,
    errors: sum(samples.map((sample) => sample.errors)),
    p50_ms: requests && sum(samples.map((sample) => sample.p50_ms * sample.requests)) / requests,
    p99_ms: Math.max(0, ...samples.map((sample) => sample.p99_ms)),
  };
}

/**
 * Totals the traffic in `ticks`. `errors` is a percentage.
 * @param {Tick[]} ticks @param {string} service @param {string} [pool] Without it, the whole service.
 */
export function summarize(ticks, service, pool) {
  const samples = ticks.flatMap(({ services, share }) => (services.get(service) ?? [])
    .filter((sample) => pool === undefined || sample.pool === pool)
    .map((sample) => (share === 1 ? sample : { ...sample, requests: sample.requests * share, errors: sample.errors * share })));
  const { requests, errors: failed, p50_ms, p99_ms } = merge(samples);
  const seconds = sum(ticks.map((tick) => tick.end - tick.start)) / 1000;
  return {
    requests,
    rate: seconds ? requests / seconds : null,
    errors: requests ? (100 * failed) / requests : null,
    p50: requests ? p50_ms : null,
    p99: requests ? p99_ms : null,
  };
}

/** Returns when each service's requests last failed, and how many did. @param {Tick[]} ticks */
export function failuresIn(ticks) {
  /** @type {Map<string, {failed: number, last: number}>} */
  const failures = new Map();
  for (const { services, share, end } of ticks) {
    for (const { service, errors } of [...services.values()].flat()) {
      if (errors > 0) failures.set(service, { failed: (failures.get(service)?.failed ?? 0) + errors * share, last: end });
    }
  }
  return failures;
}
