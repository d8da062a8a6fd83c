// The page's copy of the proxy's state.
// Events only mark parts of it as stale. The store then fetches those parts, and calls back for a redraw.

import { ApiError, call, servicePath } from "./api.js";
import { cause } from "./format.js";
import { History } from "./history.js";

/** Past this many changed services, one request for all is cheaper. */
const MAX_SINGLE_READS = 12;

export class Store {
  /** @type {Status | undefined} */ status;
  /** @type {Map<string, Service>} */ services = new Map();
  /** @type {Problem[]} */ problems = [];
  /** @type {Route[]} */ routes = [];
  history = new History();
  loaded = false;
  canWrite = false;
  /** Why the last read failed. */
  failure = "";

  /** @type {Set<string>} */ #staleServices = new Set();
  /** @type {Set<"services" | "routes" | "status" | "problems">} */ #stale = new Set();
  #routesChanged = false;
  #reading = false;
  #onRead;

  /** @param {() => void} onRead */
  constructor(onRead) {
    this.#onRead = onRead;
  }

  /** @param {string[] | null} names Null means all. @param {string} shown The service whose routes are on the page. */
  changed(names, shown) {
    if (names) names.forEach((name) => name && this.#staleServices.add(name));
    else this.#stale.add("services").add("status").add("problems");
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

  /** Refreshes the values that change with no event: requests in flight, ejections and staleness. @param {string} shown */
  poll(shown) {
    this.#stale.add("status");
    if (this.services.has(shown)) this.#staleServices.add(shown);
    this.#read();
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
