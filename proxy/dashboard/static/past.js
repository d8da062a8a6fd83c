// Reads `/v1/history` for the page that is shown: one service's, or the overview.
// These reads are kept apart from the store's, since they wait on the shared store, which may be slow or down.

import { call } from "./api.js";
import { cause } from "./format.js";
import { ALL_SERVICES } from "./history.js";

/** The ranges that the charts offer, in seconds. */
export const RANGES = [300, 900, 3600];
const MAX_EVENTS = 100;
/** A read of all services uses longer periods, so that it holds about this many samples at most. */
const MAX_SAMPLES = 4000;
const MAX_PERIODS = 360;
const TRAFFIC_INTERVAL_MS = 60_000;
/** Ejections and other replicas' writes are not on the stream, so events are read this often in any case. */
const EVENTS_INTERVAL_MS = 15_000;
/** The server records an event a moment after the stream has told of it. */
const SETTLE_MS = 2500;

export class Past {
  /** Oldest first. @type {HistoryEvent[]} */ events = [];
  /** Why the events or the traffic may be incomplete. @type {string[]} */ warnings = [];
  range = RANGES[1];
  loaded = false;

  #service = ALL_SERVICES;
  #trafficDue = 0;
  #eventsDue = 0;
  #lastNews = 0;
  #reading = false;
  #store;
  #onRead;

  /** @param {import("./store.js").Store} store @param {() => void} onRead */
  constructor(store, onRead) {
    this.#store = store;
    this.#onRead = onRead;
  }

  /** @param {string} service */
  show(service) {
    if (service === this.#service) return;
    this.#service = service;
    this.events = [];
    this.loaded = false;
    this.reload();
  }

  /** @param {number} seconds */
  setRange(seconds) {
    this.range = seconds;
    this.reload();
    this.#onRead();
  }

  reload() {
    this.#trafficDue = this.#eventsDue = 0;
    this.poll();
  }

  /** Notes that something happened, so that the next polls read events. @param {string} [service] */
  happened(service) {
    if (this.#service !== ALL_SERVICES && service !== this.#service) return;
    this.#eventsDue = 0;
    this.#lastNews = performance.now();
  }

  /** Reads whatever is due, one round at a time. */
  async poll() {
    const [service, range, now] = [this.#service, this.range, performance.now()];
    if (this.#reading || !this.#store.loaded || now < Math.min(this.#trafficDue, this.#eventsDue)) return;
    this.#reading = true;
    const wantsTraffic = now >= this.#trafficDue;
    if (wantsTraffic) this.#trafficDue = now + TRAFFIC_INTERVAL_MS;
    this.#eventsDue = now - this.#lastNews < SETTLE_MS ? now : now + EVENTS_INTERVAL_MS;
    try {
      await Promise.all([this.#readEvents(service), wantsTraffic && this.#readTraffic(service, range)]);
    } catch (error) {
      this.warnings = [`The history could not be read: ${cause(error)}.`];
      this.#trafficDue = Math.min(this.#trafficDue, now + EVENTS_INTERVAL_MS);
    }
    this.#reading = false;
    this.#onRead();
    if (service !== this.#service || range !== this.range) this.poll();
  }

  /** @param {string} service */
  async #readEvents(service) {
    // The traffic comes along unasked, and the longest step keeps it small.
    const { events, warnings } = await read(service, { step: "1h", limit: String(MAX_EVENTS) });
    if (service !== this.#service) return;
    const known = new Set(this.events.map((event) => event.time));
    const ejected = events.filter((event) => event.event === "ejection" && this.loaded && !known.has(event.time));
    this.#store.refresh(ejected.map((event) => event.service));
    Object.assign(this, { events, warnings, loaded: true });
  }

  /** @param {string} service @param {number} range */
  async #readTraffic(service, range) {
    const pools = service === ALL_SERVICES ? [...this.#store.services.values()].flatMap((it) => it.pools).length : 1;
    const step = Math.ceil(range / Math.min(MAX_PERIODS, Math.max(1, MAX_SAMPLES / pools)));
    const { traffic } = await read(service, { since: `${range}s`, step: `${step}s`, limit: "1" });
    if (service === this.#service) this.#store.history.setRecorded(service, traffic);
  }
}

/** @param {string} service @param {Record<string, string>} query @returns {Promise<HistoryPage>} */
const read = (service, query) => call(`history?${new URLSearchParams(service ? { service, ...query } : query)}`);
