// Judges how each service and each instance is doing, so that the header, the list and the pages all say the same.
// A service is judged by its problems first, then by its latest requests, and only then by its instances' health.

import { count, percent, sum } from "./format.js";
import { slice, summarize } from "./history.js";

const RECENT_SECONDS = 10;
/** From this percentage of failed requests, a service or an instance is shown as failing. */
const FAILING_PERCENT = 10;
/** An instance is slow if its median latency is this many times its pool's usual one, and longer by the margin. */
const SLOW_FACTOR = 3;
const SLOW_MARGIN_MS = 50;

/** The kinds of problem that mean users are failing, with the word for each, worst first. */
export const OUTAGES = new Map([["service-gone", "gone"], ["service-down", "down"], ["service-failing", "failing"]]);

/**
 * @typedef {object} Condition
 * @property {import("./widgets.js").Tone} tone
 * @property {string} label A word or two, for the list.
 * @property {string[]} causes What is wrong with the service's traffic or instances, if anything.
 * @property {string} [since]
 * @property {{rate: number | null, errors: number | null}} traffic
 */

/** Judges every service, including those that only a problem still names. @param {import("./store.js").Store} store */
export function judgeServices({ services, problems, history }) {
  const ticks = slice(history.live, history.now - RECENT_SECONDS * 1000, Infinity);
  const problemsOf = Map.groupBy(problems, (problem) => problem.service ?? "");
  const inOutage = problems.filter((problem) => OUTAGES.has(problem.kind)).flatMap((problem) => problem.service ?? []);
  return new Map([...new Set([...services.keys(), ...inOutage])].map((name) => {
    const service = services.get(name);
    const live = summarize(ticks, name);
    // The server's own figures stand in until the stream has run for long enough.
    const reported = history.live.length < RECENT_SECONDS && !live.errors && service?.traffic;
    const traffic = reported ? { rate: reported.rate, errors: errorPercent(reported) } : live;
    return [name, { ...judge(service, problemsOf.get(name) ?? [], traffic.errors), traffic }];
  }));
}

/** @param {Service | undefined} service @param {Problem[]} problems @param {number | null} errors @returns {Omit<Condition, "traffic">} */
function judge(service, problems, errors) {
  const outages = [...OUTAGES.keys()].flatMap((kind) => problems.filter((problem) => problem.kind === kind));
  if (outages.length > 0) {
    const since = outages.map((problem) => problem.since).sort()[0];
    return { tone: "bad", label: OUTAGES.get(outages[0].kind) ?? "", causes: outages.map((problem) => problem.message), since };
  }
  if (service?.policy.maintenance) return { tone: "warn", label: "maintenance", causes: [] };
  const pools = service?.pools ?? [];
  const instances = pools.flatMap((pool) => pool.instances);
  const { usable, total } = headcount(pools);
  if (errors) {
    const why = causesOf(service?.traffic).map(([cause]) => cause).join(", ");
    const causes = [`${percent(errors)} of the requests in the last ${RECENT_SECONDS} s failed${why && `: ${why}`}`];
    return { tone: errorTone(errors), label: `${percent(errors)} errors`, causes };
  }
  if (total === 0) return { tone: "idle", label: "no instance", causes: [] };
  if (usable === 0) return { tone: "bad", label: `0/${total} up`, causes: ["no instance is fit to serve"] };

  const faults = faultsIn(pools);
  const causes = [...faults].slice(0, 3).map(([instance, fault]) => describeFault(instance, fault));
  if (faults.size > causes.length) causes.push(`and ${count(faults.size - causes.length, "more instance")}`);
  if (usable < instances.length) return { tone: "warn", label: `${usable}/${total} up`, causes };
  if (faults.size > 0) return { tone: "warn", label: `${faults.size} ${[...faults.values()][0]}`, causes };
  if (problems.length > 0) return { tone: "warn", label: "problem", causes };
  return { tone: "good", label: `${usable}/${total} up`, causes };
}

/** @param {Instance} instance @param {string} fault */
function describeFault({ short_id, ejected, last_ejection, failing_check, traffic }, fault) {
  const cause = ejected ? last_ejection?.cause : failing_check?.name ?? causesOf(traffic)[0]?.[0];
  return `${short_id} is ${fault}${cause ? `: ${cause}` : ""}`;
}

/** Counts instances. An ejected one is still routed to as a last resort, but is not counted as usable. @param {Pool[]} pools */
export const headcount = (pools) => ({
  usable: sum(pools.map((pool) => pool.instances.filter((instance) => instance.serving && !instance.ejected).length)),
  total: sum(pools.map((pool) => pool.instances.length)),
});

/** Returns a word for each instance that does badly. @param {Pool[]} pools */
export function faultsIn(pools) {
  /** @type {Map<Instance, "ejected" | "critical" | "failing" | "slow">} */
  const faults = new Map();
  for (const { instances } of pools) {
    const medians = instances.flatMap(({ traffic }) => (traffic?.errors === 0 ? traffic.p50_ms ?? [] : [])).sort((a, b) => a - b);
    const usual = medians[Math.floor((medians.length - 1) / 2)] ?? Infinity;
    for (const instance of instances) {
      const { ejected, health, traffic } = instance;
      if (ejected) faults.set(instance, "ejected");
      else if (health === "critical") faults.set(instance, "critical");
      else if (errorPercent(traffic) >= FAILING_PERCENT) faults.set(instance, "failing");
      else if ((traffic?.p50_ms ?? 0) > Math.max(usual * SLOW_FACTOR, usual + SLOW_MARGIN_MS)) faults.set(instance, "slow");
    }
  }
  return faults;
}

/** @param {RecentTraffic | null} traffic */
export const errorPercent = (traffic) => (traffic?.requests ? (100 * traffic.errors) / traffic.requests : 0);

/** @param {number} errors */
const errorTone = (errors) => (errors >= FAILING_PERCENT ? "bad" : "warn");

/** Returns each cause of errors with its count, commonest first. @param {RecentTraffic | null | undefined} traffic */
export const causesOf = (traffic) => Object.entries(traffic?.errors_by_cause ?? {}).sort(([, a], [, b]) => b - a);

/**
 * Sums up the whole proxy for the header. The verdict is good only if nothing at all is known to be wrong.
 * @param {import("./store.js").Store} store @returns {[import("./widgets.js").Tone, string]}
 */
export function verdict({ services, conditions, problems, isCurrent }) {
  const all = [...conditions.values()];
  const failing = all.filter(({ tone }) => tone === "bad").length;
  const degraded = all.filter(({ causes }) => causes.length > 0).length;
  const listed = problems.length > 0 && count(problems.length, "problem");
  if (failing > 0) return ["bad", [`${count(failing, "service")} failing`, listed].filter(Boolean).join(", ")];
  if (listed) return ["warn", listed];
  if (degraded > 0) return ["warn", `${count(degraded, "service")} degraded`];
  const closed = [...services.values()].filter(({ policy }) => policy.maintenance).length;
  if (closed > 0) return ["warn", `${count(closed, "service")} in maintenance`];
  return isCurrent ? ["good", "No problems"] : ["idle", "State unknown"];
}
