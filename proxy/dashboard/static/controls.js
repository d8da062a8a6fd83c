// The buttons that change traffic: split, set the stage color, promote, roll back and drain.
// Each opens a dialog with the server's preview of the result, and writes only after a confirmation.

import { call, servicePath } from "./api.js";
import { confirmWrite } from "./dialog.js";
import { h, patch } from "./dom.js";
import { count, percent } from "./format.js";
import { maintenanceControl } from "./maintenance.js";
import { describePolicy, describeSplit, poolsOf, ROLES } from "./pools.js";
import { startControl } from "./rollout.js";
import { writeButton } from "./token.js";
import { code, isCanary, poolLabel, quiet, shareBar, state, table } from "./widgets.js";

/** @param {Service} service */
export function policyControls(service) {
  const { name, policy: { live, stage, last, split } } = service;
  const promote = () => confirmRoles(service, "promote", "Promote", stage ?? "");
  const rollBack = () => confirmRoles(service, "rollback", "Roll back", last ?? "");
  return h("div", { class: "buttons" },
    writeButton(name, "Clear split", { hidden: !split, onclick: () => confirmClear(service) }),
    writeButton(name, "Split", { onclick: () => confirmSplit(service) }),
    writeButton(name, "Set stage", { onclick: () => confirmStage(service) }),
    startControl(service),
    writeButton(name, "Promote", { onclick: promote }, stage ? stage === live && "The stage color is live already" : "No stage color is set"),
    writeButton(name, "Roll back", { onclick: rollBack }, last ? last === live && "The last color is live already" : "No last color is set"),
    maintenanceControl(service));
}

/** @param {Service} service @param {Record<string, string>} proposal @returns {Promise<Preview>} */
const readPreview = ({ name }, proposal) => call(`${servicePath(name)}/preview?${new URLSearchParams(proposal)}`);

/** Throws if the policy has changed since the dialog showed it. @param {Service} service */
async function ensureSamePolicy({ name, policy }) {
  const current = describePolicy((await call(servicePath(name))).policy);
  if (current !== describePolicy(policy)) throw new Error(`the policy has since changed to ${current}. Cancel, and look again`);
}

/** @param {{name: string, percent: number, serving: number}[]} pools @param {string | null} name */
const named = (pools, name) => pools.find((pool) => pool.name === name);

/** @param {{serving: number} | undefined} pool */
const readiness = (pool) => (pool?.serving ? quiet(`${pool.serving} serving`) : state("bad", "none serving"));

/** @param {Preview | undefined} preview @param {string} pool */
const shareAfter = (preview, pool) => (preview ? percent(named(preview.pools, pool)?.percent ?? 0) : "–");

/** Each pool's share, now and after the write. @param {Service} service @param {Preview | undefined} preview */
const shareTable = (service, preview) => table(["Pool", "", ">Now", ">After"], poolsOf(service).map((pool) => [
  poolLabel(pool.name), readiness(named((preview ?? service).pools, pool.name)), percent(pool.percent), h("b", {}, shareAfter(preview, pool.name)),
]));

/** Each role's color, now and after the write. @param {Service} service @param {Preview | undefined} preview */
function roleTable({ policy }, preview) {
  /** @param {string | null} pool */
  const label = (pool) => (pool ? poolLabel(pool) : quiet("none"));
  return table(["Role", "Now", "After", ""], ROLES.map((role) => [
    role,
    label(policy[role]),
    preview ? label(preview.policy[role]) : "–",
    preview?.policy[role] && readiness(named(preview.pools, preview.policy[role])),
  ]));
}

/** @param {Service} service @param {string} action @param {string} verb @param {string} color The color that becomes live. */
function confirmRoles(service, action, verb, color) {
  const { name, policy: { split } } = service;
  const body = h("div");
  /** @param {Preview} [preview] */
  const draw = (preview) => patch(body,
    h("p", {}, h("b", {}, color), " becomes the live color at once, on every replica.",
      split && [" The split ", code(describeSplit(split)), " is cleared."]),
    roleTable(service, preview), shareTable(service, preview));
  draw();
  confirmWrite({
    title: `${verb} ${name}`, body, verb: `Make ${color} live`, draw,
    preview: () => readPreview(service, { action, to: color }),
    check: () => ensureSamePolicy(service),
    write: (force) => call(`${servicePath(name)}/${action}?to=${encodeURIComponent(color)}&force=${force}`, "POST"),
  });
}

/** @param {Service} service */
function confirmStage(service) {
  const { name, policy } = service;
  const colors = poolsOf(service).map((pool) => pool.name).filter((pool) => !isCanary(pool) && pool !== policy.live);
  const value = policy.stage ?? colors[0] ?? "";
  const input = h("input", { name: "stage", value, list: "stage-colors", required: true, autocomplete: "off", spellcheck: "false" });
  const roles = h("div", {}, roleTable(service, undefined));
  confirmWrite({
    title: `Set the stage color of ${name}`,
    body: h("div", {},
      h("p", {}, "The stage color is the one that Promote makes live, and that a rollout tries. Routes with ", code("pool=stage"), " lead to it."),
      h("label", {}, "Stage color", input),
      h("datalist", { id: "stage-colors" }, colors.map((color) => h("option", { value: color }))),
      roles),
    verb: "Set stage color",
    async preview() {
      if (!input.value.trim()) throw new Error("name a color");
      return readPreview(service, { action: "colors", body: JSON.stringify({ stage: input.value.trim() }) });
    },
    draw: (preview) => patch(roles, roleTable(service, preview)),
    check: () => ensureSamePolicy(service),
    write: (force) => call(`${servicePath(name)}/colors?force=${force}`, "PUT", { stage: input.value.trim() }),
  });
}

/** @param {Service} service */
function confirmClear(service) {
  const body = h("div");
  /** @param {Preview} [preview] */
  const draw = (preview) => patch(body,
    h("p", {}, "The split ", code(describeSplit(service.policy.split ?? {})), " is removed on every replica."),
    shareTable(service, preview));
  draw();
  confirmWrite({
    title: `Clear the split of ${service.name}`, body, verb: "Clear split", draw,
    preview: () => readPreview(service, { action: "clear-split" }),
    check: () => ensureSamePolicy(service),
    write: (force) => call(`${servicePath(service.name)}/split?force=${force}`, "DELETE"),
  });
}

/** @param {Service} service */
function confirmSplit(service) {
  const stored = service.policy.split && new Map(Object.entries(service.policy.split));
  const fields = poolsOf(service).map((pool) => {
    const value = (stored ? stored.get(pool.name) : pool.percent || undefined) ?? "";
    const input = h("input", { type: "number", name: pool.name, min: 0, step: "any", value, "aria-label": `Weight of ${pool.name}` });
    return { pool, input, after: h("b", {}, "–") };
  });
  const weights = () => Object.fromEntries(fields.filter(({ input }) => input.value !== "")
    .map(({ pool, input }) => [pool.name, Number(input.value)]));
  const bar = h("div", { class: "preview" }, shareBar([]));
  const rows = fields.map(({ pool, input, after }) => [poolLabel(pool.name), readiness(pool), percent(pool.percent), input, after]);
  const hasCanary = fields.some(({ pool }) => isCanary(pool.name));
  confirmWrite({
    title: `Split ${service.name}`,
    body: h("div", {},
      h("p", {}, "Weights are relative, and apply at once on every replica.",
        hasCanary && " A canary that you leave empty keeps the share that its tag asks for."),
      table(["Pool", "", ">Now", ">Weight", ">After"], rows), bar),
    verb: "Apply split",
    async preview() {
      if (!Object.values(weights()).some((weight) => weight > 0)) throw new Error("give a pool a weight above 0");
      return readPreview(service, { action: "split", body: JSON.stringify(weights()) });
    },
    draw(preview) {
      for (const { pool, after } of fields) patch(after, shareAfter(preview, pool.name));
      patch(bar, shareBar(preview?.pools ?? []));
    },
    check: () => ensureSamePolicy(service),
    write: (force) => call(`${servicePath(service.name)}/split?force=${force}`, "PUT", weights()),
  });
}

/** @param {Service} service @param {Pool} pool @param {Instance} instance */
export function drainControl(service, pool, instance) {
  const verb = instance.drained ? "Undrain" : "Drain";
  const onclick = () => confirmDrain(service, pool, instance, verb);
  return writeButton(service.name, verb, { class: "small", "aria-label": `${verb} ${instance.id}`, onclick });
}

/** @param {Service} service @param {Pool} pool @param {Instance} instance @param {string} verb */
function confirmDrain(service, pool, { id, short_id, node, drained }, verb) {
  const instance = node ? `${id}@${node}` : id;
  const path = `instances/${encodeURIComponent(instance)}/drain?service=${encodeURIComponent(service.name)}`;
  const effect = drained
    ? "It takes requests again, on every replica, as long as it is healthy."
    : "It gets no new requests on any replica, and finishes those in flight.";
  const body = h("div");
  /** @param {Preview} [preview] */
  function draw(preview) {
    const left = named(preview?.pools ?? [], pool.name)?.serving;
    const remainder = preview && ` That leaves ${pool.name} of ${service.name} with ${left ? count(left, "instance") : "no instance"} serving.`;
    patch(body, h("p", {}, effect, remainder), shareTable(service, preview));
  }
  draw();
  confirmWrite({
    title: `${verb} ${short_id}`, body, verb, draw,
    preview: () => readPreview(service, { action: verb.toLowerCase(), instance }),
    write: (force) => (drained ? call(path, "DELETE") : call(`${path}&force=${force}`, "PUT")),
  });
}
