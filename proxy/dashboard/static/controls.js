// The buttons that change traffic: split, promote, roll back and drain.
// Each opens a dialog that shows what will change, and writes only after a confirmation.

import { call, servicePath } from "./api.js";
import { confirmWrite } from "./dialog.js";
import { h, patch } from "./dom.js";
import { count, percent, sum } from "./format.js";
import { describePolicy, describeSplit, poolsOf, ROLES } from "./pools.js";
import { startControl } from "./rollout.js";
import { code, isCanary, poolLabel, quiet, shareBar, state, table } from "./widgets.js";

/** @param {Service} service */
export function policyControls(service) {
  const { live, stage, last, split } = service.policy;
  const promote = () => confirmRoles(service, "promote", "Promote", { live: stage, last: live, stage: last });
  const rollBack = () => confirmRoles(service, "rollback", "Roll back", { live: last, last: live, stage });
  return h("div", { class: "buttons" },
    h("button", { hidden: !split, onclick: () => confirmClear(service) }, "Clear split"),
    h("button", { onclick: () => confirmSplit(service) }, "Split"),
    startControl(service),
    h("button", { disabled: !stage, title: !stage && "No stage color is set", onclick: promote }, "Promote"),
    h("button", { disabled: !last, title: !last && "No last color is set", onclick: rollBack }, "Roll back"));
}

/**
 * Writes the policy, unless it has changed since the dialog showed it.
 * @param {Service} service @param {string} method @param {string} action @param {boolean} force @param {unknown} [body]
 */
async function writePolicy({ name, policy }, method, action, force, body) {
  const current = describePolicy((await call(servicePath(name))).policy);
  if (current !== describePolicy(policy)) throw new Error(`the policy has since changed to ${current}. Cancel, and look again.`);
  await call(`${servicePath(name)}/${action}${action.includes("?") ? "&" : "?"}force=${force}`, method, body);
}

/** @param {Pool | undefined} pool */
const readiness = (pool) => (pool?.serving ? quiet(`${pool.serving} serving`) : state("bad", "none serving"));

/** @param {Service} service @param {string} action @param {string} verb @param {Record<Role, string | null>} after */
function confirmRoles(service, action, verb, after) {
  const { policy, pools, name } = service;
  /** @param {string | null} pool */
  const label = (pool) => (pool ? poolLabel(pool) : quiet("none"));
  const rows = ROLES.map((role) => [
    role, label(policy[role]), label(after[role]), after[role] && readiness(pools.find((pool) => pool.name === after[role])),
  ]);
  confirmWrite(`${verb} ${name}`, [
    h("p", {}, "Traffic moves to ", h("b", {}, after.live), " at once, on every replica.",
      policy.split && [" The split ", code(describeSplit(policy.split)), " is cleared."]),
    table(["Role", "Now", "After", ""], rows),
  ], `Make ${after.live} live`, (force) => writePolicy(service, "POST", `${action}?to=${encodeURIComponent(after.live ?? "")}`, force));
}

/** @param {Service} service */
function confirmClear(service) {
  const { split, live } = service.policy;
  confirmWrite(`Clear the split of ${service.name}`,
    h("p", {}, "The split ", code(describeSplit(split ?? {})), " is removed on every replica, and traffic goes to ",
      live ? ["the live color, ", h("b", {}, live)] : "the base pool", "."),
    "Clear split", (force) => writePolicy(service, "DELETE", "split", force));
}

/** @param {Service} service */
function confirmSplit(service) {
  const stored = service.policy.split && new Map(Object.entries(service.policy.split));
  const fields = poolsOf(service).map((pool) => {
    const value = (stored ? stored.get(pool.name) : pool.percent || undefined) ?? "";
    const input = h("input", { type: "number", name: pool.name, min: 0, step: "any", value, "aria-label": `Weight of ${pool.name}` });
    return { pool, input, after: h("b") };
  });
  const bar = h("div", { class: "preview" });
  const rows = fields.map(({ pool, input, after }) => [poolLabel(pool.name), readiness(pool), percent(pool.percent), input, after]);
  const body = h("div", {},
    h("p", {}, "Weights are relative, and apply at once on every replica."),
    table(["Pool", "", ">Now", ">Weight", ">After"], rows), bar);

  function preview() {
    const weights = fields.map(({ input }) => Math.max(0, Number(input.value)));
    const shares = fields.map(({ pool }, i) => ({ name: pool.name, percent: (100 * weights[i]) / (sum(weights) || 1) }));
    fields.forEach(({ pool, input, after }, i) => {
      // A split that leaves a canary out does not take away the share that its tag asks for.
      const byTag = input.value === "" && isCanary(pool.name);
      patch(after, byTag ? quiet("by tag") : percent(shares[i].percent));
    });
    patch(bar, shareBar(shares));
  }
  body.oninput = preview;
  preview();

  const weights = () => Object.fromEntries(fields.filter(({ input }) => input.value !== "")
    .map(({ pool, input }) => [pool.name, Number(input.value)]));
  confirmWrite(`Split ${service.name}`, body, "Apply split", (force) => writePolicy(service, "PUT", "split", force, weights()));
}

/** @param {Service} service @param {Pool} pool @param {Instance} instance */
export function drainControl(service, pool, { id, node, drained, serving }) {
  const verb = drained ? "Undrain" : "Drain";
  const path = `instances/${encodeURIComponent(node ? `${id}@${node}` : id)}/drain?service=${encodeURIComponent(service.name)}`;
  const left = pool.serving - Number(serving);
  const effect = drained
    ? "It takes requests again, on every replica, as long as it is healthy."
    : `It gets no new requests on any replica, and finishes those in flight. That leaves ${pool.name} of ${service.name} `
      + `with ${left ? count(left, "instance") : "no instance"} serving.`;
  const onclick = () => confirmWrite(`${verb} ${id}`, h("p", {}, effect), verb,
    (force) => (drained ? call(path, "DELETE") : call(`${path}&force=${force}`, "PUT")));
  return h("button", { class: "small", "aria-label": `${verb} ${id}`, onclick }, verb);
}
