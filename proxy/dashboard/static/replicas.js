// The Replicas panel: every replica that shares the store, and whether each routes by the latest policy.

import { h } from "./dom.js";
import { duration, moment } from "./format.js";
import { badge, quiet, section, state, table } from "./widgets.js";

/** @param {import("./store.js").Store} store @returns {Child} */
export function replicas({ fleet }) {
  if (!fleet) return null;
  if ("failure" in fleet) return section("Replicas", "", h("p", { class: "notice" }, `The replicas could not be listed: ${fleet.failure}`));
  return section("Replicas", `as of ${moment(fleet.time)}`,
    table(["Replica", "State", "Policy", "Sources", ">Version"], fleet.replicas.map(row)),
    fleet.replicas.flatMap((replica) => replica.warnings).map((warning) => h("p", { class: "notice" }, warning)));
}

/** @param {Replica} replica */
function row({ name, is_self, responding, last_seen, ready, policy_known, policy_current, sources, version }) {
  const title = h("span", { class: "inline" }, h("b", {}, name), is_self && badge("this one"));
  // The rest of a silent replica's record is as old as its last word, so it is left out.
  if (!responding) return [title, state("bad", `silent since ${moment(last_seen)}`), "", "", quiet(version)];
  const policy = policy_current ? state("good", "latest") : state("warn", "behind");
  return [
    title,
    ready ? state("good", "ready") : state("bad", "not ready"),
    policy_known ? policy : state("idle", "unknown"),
    h("span", { class: "inline" }, sources.map(sourceState)),
    quiet(version),
  ];
}

/** @param {Source} source */
export function sourceState({ name, loaded, healthy, stale_seconds, error }) {
  if (!healthy) return state("bad", `${name} down for ${duration(stale_seconds)}`, error ?? undefined);
  return loaded ? state("good", name, "This source is up to date") : state("warn", `${name} loading`);
}
