// The page's copy of the proxy's state.
// Events only mark parts of it as stale. The store then fetches those parts, and calls back for a redraw.

import { ApiError, call, servicePath } from "./api.js";
import { judgeServices, OUTAGES } from "./condition.js";
import { cause } from "./format.js";
import { History } from "./history.js";
import { Past } from "./past.js";

/** Past this many changed services, one request for all is cheaper. */
const MAX_SINGLE_READS = 12;
/** Each poll reads this many of the services that are in trouble, in turn. */
const TROUBLED_READS = 4;
/** Listing the replicas reads the shared store, so it is done rarely. */
const FLEET_INTERVAL_MS = 30_000;
const CERTIFICATES_INTERVAL_MS = 4000;

export class Store {
  /** @type {Status | undefined} */ status;
  /** @type {Map<string, Service>} */ services = new Map();
  /** @type {Problem[]} */ problems = [];
  /** @type {Route[]} */ routes = [];
  /** @type {Map<string, import("./condition.js").Condition>} */ conditions = new Map();
  /** @type {{time: number, replicas: Replica[]} | {failure: string} | undefined} */ fleet;
  /** @type {Certificate[] | {failure: string}} */ certificates = [];
  history = new History();
  past;
  /** Whether the event stream is open. */
  connected = false;
  loaded = false;
  canWrite = false;
  /** Why the last read failed. */
  failure = "";

  /** @type {Set<string>} */ #staleServices = new Set();
  /** @type {Set<"services" | "routes" | "status" | "problems">} */ #stale = new Set();
  #routesChanged = false;
  #reading = false;
  #polls = 0;
  #fleetDue = 0;
  #certificatesDue = 0;
  #onRead;

  /** @param {() => void} onRead */
  constructor(onRead) {
    this.#onRead = onRead;
    this.past = new Past(this, onRead);
  }

  /** Whether the page is in touch with tagway, and tagway with all its sources. */
  get isCurrent() {
    const sourcesAreCurrent = this.status?.sources.every((source) => source.loaded && source.healthy)
      && !this.problems.some((problem) => problem.kind === "source-lagging");
    return this.loaded && this.connected && !this.failure && Boolean(sourcesAreCurrent);
  }

  /** Judges the services afresh, for a redraw. */
  judge() {
    this.conditions = judgeServices(this);
  }

  /** @param {string[] | null} names Null means all. @param {string} shown The service whose routes are on the page. */
  changed(names, shown) {
    if (names) names.forEach((name) => name && this.#staleServices.add(name));
    else this.#stale.add("services").add("status").add("problems");
    (names ?? [shown]).forEach((name) => this.past.happened(name));
    this.#routesChanged = true;
    if (!names || names.includes(shown)) this.needRoutes();
    this.#read();
  }

  /** Fetches the routes if they may have changed. */
  needRoutes() {
    if (this.#routesChanged) this.#stale.add("routes");
    this.#routesChanged = false;
    this.#read();
  }

  problemsChanged() {
    this.#stale.add("problems");
    this.#read();
  }

  /** @param {string[]} names */
  refresh(names) {
    names.filter((name) => this.services.has(name)).forEach((name) => this.#staleServices.add(name));
    this.#read();
  }

  /**
   * Refreshes the values that change with no event: each instance's figures, ejections, staleness, and the message of
   * an outage.
   * @param {string} shown
   */
  poll(shown) {
    this.#stale.add("status");
    if (this.problems.some(({ kind }) => OUTAGES.has(kind) || kind === "source-lagging")) this.#stale.add("problems");
    const troubled = [...this.conditions].filter(([, { causes }]) => causes.length > 0).map(([name]) => name);
    const first = (this.#polls++ % Math.ceil(troubled.length / TROUBLED_READS)) * TROUBLED_READS;
    this.refresh([shown, ...troubled.slice(first, first + TROUBLED_READS)]);
    this.past.poll();
  }

  /** Lists the replicas, unless that was done lately. */
  async needFleet() {
    if (performance.now() < this.#fleetDue) return;
    this.#fleetDue = performance.now() + FLEET_INTERVAL_MS;
    this.fleet = await call("replicas").then((replicas) => ({ time: Date.now(), replicas }), (error) => ({ failure: cause(error) }));
    this.#onRead();
  }

  /** Lists the certificates, which change with no event, unless that was done lately. */
  needCertificates() {
    if (performance.now() >= this.#certificatesDue) this.readCertificates();
  }

  async readCertificates() {
    this.#certificatesDue = performance.now() + CERTIFICATES_INTERVAL_MS;
    this.certificates = await call("certificates").catch((error) => ({ failure: cause(error) }));
    this.#onRead();
  }

  /** Refreshes a live rollout's results and progress, which change with no event. @param {string} shown */
  followRollout(shown) {
    if (!this.services.get(shown)?.rollout?.live) return;
    this.#staleServices.add(shown);
    this.#read();
  }

  /** Fetches the stale parts, one round at a time, so that an old response never replaces a newer one. */
  async #read() {
    if (this.#reading) return;
    this.#reading = true;
    try {
      while (this.#stale.size + this.#staleServices.size > 0) {
        await this.#readStale();
        this.failure = "";
        this.#onRead();
      }
    } catch (error) {
      this.failure = cause(error);
      this.#stale.add("services").add("routes").add("status").add("problems");
      this.#onRead();
    } finally {
      this.#reading = false;
    }
  }

  async #readStale() {
    const [stale, names] = [this.#stale, [...this.#staleServices]];
    this.#stale = new Set();
    this.#staleServices.clear();
    const all = stale.has("services") || names.length > MAX_SINGLE_READS;
    await Promise.all([
      ...(all ? [this.#readServices()] : names.map((name) => this.#readService(name))),
      stale.has("status") && call("status").then((status) => (this.status = status)),
      stale.has("routes") && call("routes").then((routes) => (this.routes = routes)),
      stale.has("problems") && call("problems").then((problems) => (this.problems = problems)),
    ]);
  }

  async #readServices() {
    /** @type {Service[]} */
    const services = await call("services");
    this.services = new Map(services.map((service) => [service.name, service]));
    this.loaded = true;
    this.past.poll();
  }

  /** @param {string} name */
  async #readService(name) {
    try {
      this.services.set(name, await call(servicePath(name)));
    } catch (error) {
      if (!(error instanceof ApiError && error.status === 404)) throw error;
      this.services.delete(name);
    }
  }
}
