// The Pools panel: each pool's roles, the share of traffic that it is given, and the share that it has had lately.
// The functions that put a policy into words are here too.

import { headcount } from "./condition.js";
import { h } from "./dom.js";
import { millis, percent, rate } from "./format.js";
import { summarize } from "./history.js";
import { badge, inOrder, paint, poolLabel, quiet, section, state, table } from "./widgets.js";

const WINDOW_SECONDS = 30;

/** @type {Role[]} */
export const ROLES = ["live", "stage", "last"];

/** @param {Policy} policy */
export function describePolicy(policy) {
  const roles = ROLES.filter((role) => policy[role]).map((role) => `${role} ${policy[role]}`);
  return [policy.split && `split ${describeSplit(policy.split)}`, ...roles].filter(Boolean).join(", ") || "no policy";
}

/** @param {Record<string, number>} split */
export const describeSplit = (split) => Object.entries(split).map(([pool, weight]) => `${pool}=${weight}`).join(" ");

/** @param {string} name @returns {Pool} */
const emptyPool = (name) => ({ name, percent: 0, serving: 0, instances: [] });

/** Returns the pools, including empty ones that only the policy names. @param {Service} service @returns {Pool[]} */
export function poolsOf({ pools, policy }) {
  const named = [...ROLES.map((role) => policy[role] ?? []).flat(), ...Object.keys(policy.split ?? {})];
  const missing = [...new Set(named)].filter((name) => !pools.some((pool) => pool.name === name));
  return inOrder([...pools, ...missing.map(emptyPool)]);
}

/** @type {import("./service.js").Panel} */
export function pools(service, { history }) {
  const { name, policy } = service;
  const ticks = history.timeline(name, WINDOW_SECONDS);
  const all = summarize(ticks, name).requests;
  const weights = new Map(Object.entries(policy.split ?? {}));
  // Requests that reached no pool are counted under the empty name.
  const unplaced = summarize(ticks, name, "").requests > 0 ? [emptyPool("")] : [];
  const rows = [...poolsOf(service), ...unplaced].map((pool) => {
    const { requests, rate: perSecond, errors, p50, p99 } = summarize(ticks, name, pool.name);
    const { usable, total } = headcount([pool]);
    const serving = pool.name && `${usable} of ${total}`;
    // A pool that cannot serve has lost its share to the others, but the split still asks for it.
    const asked = weights.get(pool.name) || pool.percent;
    return [
      h("span", { class: "inline" }, poolLabel(pool.name), ROLES.filter((role) => policy[role] === pool.name).map(badge)),
      usable === 0 && asked > 0 ? state("bad", serving) : serving,
      meter(pool.name, pool.percent),
      all ? meter(pool.name, (100 * requests) / all) : quiet("–"),
      perSecond ? rate(perSecond) : quiet("–"),
      errors ? h("b", { class: "bad" }, percent(errors)) : quiet(errors === null ? "–" : "0%"),
      p50 === null ? quiet("–") : millis(p50),
      p99 === null ? quiet("–") : millis(p99),
    ];
  });
  const rule = policy.split ? `split ${describeSplit(policy.split)} · ` : "";
  return section("Pools", `${rule}last ${WINDOW_SECONDS} s on this replica, over all routes`,
    table(["Pool", "Serving", "Share", "Actual", ">Rate", ">Errors", ">p50", ">Peak p99"], rows));
}

/** @param {string} pool @param {number} share */
const meter = (pool, share) => h("span", { class: "meter" },
  h("span", { class: share === 0 && "quiet" }, percent(share)),
  h("span", { class: "bar" }, h("i", paint(pool, "swatch", `width: ${share}%`))));
