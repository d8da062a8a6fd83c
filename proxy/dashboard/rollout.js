// A service's latest rollout: its steps, its evidence, and the controls that steer it.

import { call, servicePath } from "./api.js";
import { confirmWrite } from "./dialog.js";
import { h } from "./dom.js";
import { duration, millis, percent } from "./format.js";
import { isCanary, paint, poolLabel, quiet, section, state, table } from "./widgets.js";

/** @type {Record<Phase, import("./widgets.js").Tone>} */
export const TONES = {
  running: "good", paused: "warn", passed: "good", promoting: "good", promoted: "good", failed: "bad", ended: "idle",
};

/** @type {import("./service.js").Panel} */
export function rollout(service, { canWrite }) {
  const it = service.rollout;
  if (!it) return null;
  const ago = it.live ? "" : ` · ${duration(it.seconds)} ago`;
  const sides = [it.candidate, it.baseline].map(evidence);
  return section("Rollout", `${it.candidate.name} against ${it.baseline.name}, on all replicas${ago}`,
    h("div", { class: "card trial" },
      h("div", { class: "title" },
        h("b", {}, state(TONES[it.phase], it.phase)),
        h("p", { class: "reason" }, it.reason),
        canWrite && it.live && controls(it)),
      h("div", { class: "course" }, steps(it), it.phase === "running" && progress(it)),
      table(["Pool", ">Requests", ">Errors", ">p50", ">p99"], sides)));
}

/** @param {Rollout} it */
function steps(it) {
  const hasPassed = ["passed", "promoting", "promoted"].includes(it.phase);
  return h("ol", { class: "steps", "aria-label": "Steps" }, it.steps.map((share, index) => {
    const isPresent = index + 1 === it.step;
    const kind = index + 1 < it.step || (isPresent && hasPassed) ? "done" : isPresent && it.phase;
    return h("li", { class: kind, "aria-current": isPresent && "step" }, percent(share));
  }));
}

/** A step passes once both meters are full. @param {Rollout} it */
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
const evidence = ({ name, requests, errors, p50_ms, p99_ms }) => [
  poolLabel(name),
  number(requests),
  errors ? h("b", { class: "bad" }, `${number(errors)} (${percent((100 * errors) / requests)})`) : quiet("0"),
  ...[p50_ms, p99_ms].map((latency) => (latency === null ? quiet("–") : millis(latency))),
];

/** @param {Rollout} it */
function controls(it) {
  const { name } = it.candidate;
  /** @param {string} verb @param {boolean} fits @param {string} effect */
  const control = (verb, fits, effect) => h("button", {
    hidden: !fits,
    "aria-label": `${verb} rollout`,
    onclick: () => confirmWrite(`${verb} the rollout of ${it.service}`, h("p", {}, effect), `${verb} it`,
      () => steer(it, verb.toLowerCase())),
  }, verb);
  const outcome = it.deployment ? "the Nomad deployment is promoted"
    : isCanary(name) ? "the canaries hold their share until they are retagged or replaced"
    : `${name} becomes live`;
  return h("div", { class: "buttons" },
    control("Pause", it.phase === "running", `The share of ${name} holds. Bad evidence still fails it.`),
    control("Resume", it.phase === "paused", "The time of the present step starts again."),
    control("Promote", it.phase !== "promoting", `Any steps that are left are skipped, and ${outcome}.`),
    control("Abort", true, `The share of ${name} goes to 0 on every replica${it.deployment ? ", and the Nomad deployment is failed" : ""}.`));
}

/** What was confirmed holds only for the rollout that was shown. @param {Rollout} shown @param {string} action */
async function steer({ service, started }, action) {
  const path = `${servicePath(service)}/rollout`;
  if ((await call(path)).started !== started) throw new Error("another rollout has since begun. Cancel, and look again.");
  await call(path, "POST", { action });
}

/** @param {Service} service */
export function startControl({ name, pools, policy: { live, stage }, rollout: last }) {
  const hasCanary = pools.some((pool) => isCanary(pool.name) && pool.serving > 0);
  const hasStage = Boolean(live && stage && live !== stage);
  function onclick() {
    const plan = h("input", { name: "plan", placeholder: "5,25,50 interval=1m min-requests=100", autocomplete: "off" });
    const tried = h("select", {},
      hasCanary && h("option", { value: "" }, "The canaries, against the others"),
      hasStage && h("option", { value: "stage" }, `${stage}, against ${live}; this clears any split`));
    confirmWrite(`Roll out ${name}`, h("div", {},
      h("p", {}, "The candidate gets a rising share on every replica. It is stopped if it does worse, and promoted if it passes."),
      h("label", {}, "Candidate", tried),
      h("label", {}, "Plan; what is left out is the tag's, or the default", plan),
    ), "Start rollout", () => call(`${servicePath(name)}/rollout`, "POST", { action: "start", plan: plan.value, stage: tried.value === "stage" }));
  }
  const why = last?.live ? "A rollout is under way" : !hasCanary && !hasStage && "There is no healthy canary, and no stage color";
  return h("button", { disabled: Boolean(why), title: why, onclick }, "Roll out");
}
