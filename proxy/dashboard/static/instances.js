// The Instances panel: a row for each of a service's instances.
// Instances that have left the catalog are listed too, for as long as they have requests in flight.

import { drainControl } from "./controls.js";
import { h } from "./dom.js";
import { duration } from "./format.js";
import { code, inOrder, poolLabel, quiet, section, state, table } from "./widgets.js";

/** @type {import("./service.js").Panel} */
export function instances(service, { canWrite }) {
  const members = inOrder(service.pools).flatMap((pool) => pool.instances.map((instance) => ({ pool, instance })));
  const listed = members.map(({ pool, instance }) => [
    h("b", {}, instance.id),
    poolLabel(pool.name),
    h("span", { class: "inline" }, stateLabels(instance)),
    code(instance.address),
    quiet([instance.node, instance.datacenter].filter(Boolean).join(", ") || instance.source),
    String(instance.weight),
    String(instance.in_flight),
    canWrite && drainControl(service, pool, instance),
  ]);
  const draining = service.draining
    .filter(({ id, address }) => !members.some(({ instance }) => instance.id === id && instance.address === address))
    .map(({ id, pool, address, seconds, in_flight }) => [
      quiet(id), poolLabel(pool), state("warn", `left, draining for ${duration(seconds)}`), code(address),
      "", "", String(in_flight), "",
    ]);
  if (listed.length + draining.length === 0) return section("Instances", "None is registered.");
  return section("Instances", "",
    table(["Instance", "Pool", "State", "Address", "Where", ">Weight", ">In flight", ">"], [...listed, ...draining]));
}

/** @param {Instance} instance */
function stateLabels({ health, serving, drained, stopping, ejected, held, weight, in_flight }) {
  const labels = [
    drained && state("idle", "drained", "Taken out by hand"),
    !serving && in_flight > 0 && state("warn", "draining"),
    stopping && state("warn", "stopping", "Nomad means to stop it"),
    ejected && state("bad", "ejected", "Its requests have been failing"),
    health !== "passing" && state(health === "critical" ? "bad" : "warn", health),
    held && state("warn", "held", "Gone from a catalog that cannot be trusted just now"),
  ].filter(Boolean);
  if (labels.length > 0) return labels;
  return serving ? state("good", "healthy") : state("idle", weight === 0 ? "no weight" : "not serving");
}
