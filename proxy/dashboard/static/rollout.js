// The Rollout panel: the steps of a service's latest rollout, the results of both sides, and its controls.
// The button that starts a rollout is here too.

import { call, servicePath } from "./api.js";
import { confirmWrite } from "./dialog.js";
import { h } from "./dom.js";
import { duration, millis, percent } from "./format.js";
import { writeButton } from "./token.js";
import { isCanary, paint, poolLabel, quiet, section, state, table } from "./widgets.js";

/** @type {Record<Phase, import("./widgets.js").Tone>} */
export const TONES = {
  running: "good", paused: "warn", passed: "good", promoting: "good", promoted: "good", failed: "bad", ended: "idle",
};

/** @type {import("./service.js").Panel} */
export function rollout(service, { canWrite }) {
  const view = service.rollout;
  if (!view) return null;
  const ago = view.live ? "" : ` · ${duration(view.seconds)} ago`;
  const sides = [view.candidate, view.baseline].map(sideRow);
  return section("Rollout", `${view.candidate.name} against ${view.baseline.name}, on all replicas${ago}`,
    h("div", { class: "card trial" },
      h("div", { class: "title" },
        h("b", {}, state(TONES[view.phase], view.phase)),
        h("p", { class: "reason" }, view.reason),
        canWrite && view.live && controls(view)),
      h("div", { class: "course" }, steps(view), view.phase === "running" && progress(view)),
      table(["Pool", ">Requests", ">Errors", ">p50", ">p99"], sides)));
}

/** @param {Rollout} view */
function steps(view) {
  const hasPassed = ["passed", "promoting", "promoted"].includes(view.phase);
  return h("ol", { class: "steps", "aria-label": "Steps" }, view.steps.map((share, index) => {
    const isCurrent = index + 1 === view.step;
    const kind = index + 1 < view.step || (isCurrent && hasPassed) ? "done" : isCurrent && view.phase;
    return h("li", { class: kind, "aria-current": isCurrent && "step" }, percent(share));
  }));
}

/** A step passes once both meters are full. @param {Rollout} view */
function progress({ candidate, seconds, interval_seconds: interval, step_requests: served, min_requests: wanted }) {
  /** @param {string} name @param {number} fraction @param {string} text */
  const meter = (name, fraction, text) => [
    quiet(name),
    h("span", { class: "bar" }, h("i", paint(candidate.name, "swatch", `width: ${100 * Math.min(fraction, 1)}%`))),
    h("span", { class: "right" }, text),
  ];
  return h("div", { class: "progress" },
    meter("Time", interval ? seconds / interval : 1, `${duration(seconds)} of ${duration(interval)}`),
    meter("Requests", served / wanted, `${number(served)} of ${number(wanted)}`));
}

/** @param {number} value */
const number = (value) => value.toLocaleString("en");

/** @param {Side} side */
const sideRow = ({ name, requests, errors, p50_ms, p99_ms }) => [
  poolLabel(name),
  number(requests),
  errors ? h("b", { class: "bad" }, `${number(errors)} (${percent((100 * errors) / requests)})`) : quiet("0"),
  ...[p50_ms, p99_ms].map((latency) => (latency === null ? quiet("–") : millis(latency))),
];

/** @param {Rollout} view */
function controls(view) {
  const { name } = view.candidate;
  /** @param {string} verb @param {boolean} applies @param {string} effect */
  const control = (verb, applies, effect) => writeButton(view.service, verb, {
    hidden: !applies,
    "aria-label": `${verb} rollout`,
    onclick: () => confirmWrite({
      title: `${verb} the rollout of ${view.service}`,
      body: h("p", {}, effect),
      verb: `${verb} it`,
      check: () => ensureSameRollout(view),
      write: () => call(`${servicePath(view.service)}/rollout`, "POST", { action: verb.toLowerCase() }),
    }),
  });
  const outcome = view.deployment ? "the Nomad deployment is promoted"
    : isCanary(name) ? "the canaries hold their share until they are retagged or replaced"
    : `${name} becomes live`;
  return h("div", { class: "buttons" },
    control("Pause", view.phase === "running", `The share of ${name} holds. Bad evidence still fails it.`),
    control("Resume", view.phase === "paused", "The time of the present step starts again."),
    control("Promote", view.phase !== "promoting", `Any steps that are left are skipped, and ${outcome}.`),
    control("Abort", true, `The share of ${name} goes to 0 on every replica${view.deployment ? ", and the Nomad deployment is failed" : ""}.`));
}

/** Throws if another rollout has replaced the one shown. @param {Rollout} shown */
async function ensureSameRollout({ service, started }) {
  const current = await call(`${servicePath(service)}/rollout`);
  if (current.started !== started) throw new Error("another rollout has since begun. Cancel, and look again");
}

/** @param {Service} service */
export function startControl({ name, pools, policy: { live, stage }, rollout: last }) {
  const hasCanary = pools.some((pool) => isCanary(pool.name) && pool.serving > 0);
  const hasStage = Boolean(live && stage && live !== stage);
  function onclick() {
    const plan = h("input", { name: "plan", placeholder: "5,25,50 interval=1m min-requests=100", autocomplete: "off" });
    const candidate = h("select", {},
      hasCanary && h("option", { value: "" }, "The canaries, against the others"),
      hasStage && h("option", { value: "stage" }, `${stage}, against ${live}; this clears any split`));
    confirmWrite({
      title: `Roll out ${name}`,
      body: h("div", {},
        h("p", {}, "The candidate gets a rising share on every replica. It is stopped if it does worse, and promoted if it passes."),
        h("label", {}, "Candidate", candidate),
        h("label", {}, "Plan; what is left out is the tag's, or the default", plan)),
      verb: "Start rollout",
      write: () => call(`${servicePath(name)}/rollout`, "POST", { action: "start", plan: plan.value, stage: candidate.value === "stage" }),
    });
  }
  const disabledReason = last?.live ? "A rollout is under way" : !hasCanary && !hasStage && "There is no healthy canary, and no stage color";
  return writeButton(name, "Roll out", { onclick }, disabledReason);
}
