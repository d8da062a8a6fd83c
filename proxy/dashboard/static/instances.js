// The Instances panel: a row for each of a service's instances, and below it where it runs and why it fails.
// Instances that have left the catalog are listed too, for as long as they have requests in flight.

import { causesOf, errorPercent, faultsIn } from "./condition.js";
import { drainControl } from "./controls.js";
import { h } from "./dom.js";
import { duration, millis, moment, percent, rate } from "./format.js";
import { code, inOrder, poolLabel, quiet, section, state, table } from "./widgets.js";

const HEADINGS = ["Instance", "Pool", "State", ">Rate", ">Errors", ">p50", ">p99", ">In flight", ">"];

/** Rows keep their order whatever their state, so that a Drain button never moves from under the pointer. @type {import("./service.js").Panel} */
export function instances(service, { canWrite, conditions }) {
  const isFailing = conditions.get(service.name)?.tone === "bad";
  const faults = faultsIn(service.pools);
  const members = inOrder(service.pools).flatMap((pool) => pool.instances.map((instance) => ({ pool, instance })));
  const listed = members.map(({ pool, instance }) => {
    // A request that hangs is in no figure until it ends.
    const hangs = isFailing && instance.serving && instance.in_flight > 0 && !instance.traffic?.requests;
    const fault = faults.get(instance) ?? (hangs ? "hanging" : undefined);
    return {
      tone: fault && (fault === "slow" ? "warn" : "bad"),
      cells: [
        name(instance),
        poolLabel(pool.name),
        h("span", { class: "inline" }, stateLabels(instance, fault)),
        ...figures(instance.traffic, fault === "slow"),
        String(instance.in_flight),
        canWrite && drainControl(service, pool, instance),
      ],
      note: [whereabouts(instance), reasons(instance)],
    };
  });
  const draining = service.draining
    .filter(({ id, address }) => !members.some(({ instance }) => instance.id === id && instance.address === address))
    .map(({ id, pool, address, seconds, in_flight }) => ({
      cells: [quiet(id), poolLabel(pool), state("warn", "left"), "", "", "", "", String(in_flight), ""],
      note: h("p", { class: "quiet" }, code(address), ` · draining for ${duration(seconds)}`),
    }));
  if (listed.length + draining.length === 0) return section("Instances", "None is registered.");
  return section("Instances", "last 10 s, counting attempts that a retry made good", table(HEADINGS, [...listed, ...draining]));
}

/** @param {Instance} instance */
function name({ id, short_id }) {
  if (short_id === id) return h("b", {}, id);
  return h("details", {}, h("summary", { title: id }, h("b", {}, short_id)), code(id));
}

/** @param {Instance} instance @param {string | undefined} fault */
function stateLabels({ health, serving, drained, stopping, ejected, held, weight, in_flight }, fault) {
  const labels = [
    drained && state("idle", "drained", "Taken out by hand"),
    !serving && in_flight > 0 && state("warn", "draining"),
    stopping && state("warn", "stopping", "Nomad means to stop it"),
    ejected && state("bad", "ejected", "Its requests have been failing"),
    fault === "failing" && state("bad", "failing", "Many of its requests fail"),
    fault === "hanging" && state("bad", "no replies", "It has requests in flight, and has ended none lately"),
    fault === "slow" && state("warn", "slow", "Much slower than the rest of its pool"),
    health !== "passing" && state(health === "critical" ? "bad" : "warn", health),
    held && state("warn", "held", "Gone from a catalog that cannot be trusted just now"),
  ].filter(Boolean);
  if (labels.length > 0) return labels;
  return serving ? state("good", "healthy") : state("idle", weight === 0 ? "no weight" : "not serving");
}

/** @param {RecentTraffic | null} traffic @param {boolean} isSlow */
function figures(traffic, isSlow) {
  if (!traffic) return ["–", "–", "–", "–"].map(quiet);
  /** @param {number | null} value */
  const latency = (value) => (value === null ? quiet("–") : h("span", { class: isSlow && "slow" }, millis(value)));
  return [
    rate(traffic.rate),
    traffic.errors ? h("b", { class: "bad" }, percent(errorPercent(traffic))) : quiet("0%"),
    latency(traffic.p50_ms),
    latency(traffic.p99_ms),
  ];
}

/** @param {Instance} instance */
function whereabouts({ address, node_name, datacenter, source, job, job_version, weight }) {
  const place = [node_name, datacenter].filter(Boolean).join(", ") || source;
  const facts = [place, job && `${job} v${job_version}`, weight !== 1 && `weight ${weight}`].filter(Boolean);
  return h("p", { class: "quiet" }, code(address), facts.map((fact) => ` · ${fact}`));
}

/** @param {Instance} instance */
function reasons({ traffic, ejected, last_ejection: ejection, failing_check: check }) {
  const errors = causesOf(traffic).map(([cause, times]) => `${cause} (${times.toLocaleString("en")})`).join(", ");
  return [
    errors && h("p", {}, h("b", {}, "Errors: "), errors),
    ejection && h("p", { class: !ejected && "quiet" },
      h("b", {}, `${ejected ? "Ejected" : "Last ejected"} at ${moment(ejection.time)}: `), ejection.cause),
    check && h("p", {}, h("b", {}, `Check ${check.name}: `), code(check.output || "no output")),
  ];
}
