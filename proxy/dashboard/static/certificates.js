// The Certificates panel: each certificate with its source, hosts, expiry and last error, and the button that renews one.

import { call } from "./api.js";
import { confirmWrite } from "./dialog.js";
import { h } from "./dom.js";
import { count, duration } from "./format.js";
import { writeButton } from "./token.js";
import { quiet, section, state, table } from "./widgets.js";

const MAX_ROWS = 200;
const DAY_SECONDS = 86_400;

/** @type {Record<Certificate["state"], import("./widgets.js").Tone>} */
const TONES = { expired: "bad", failing: "bad", expiring: "warn", renewing: "warn", pending: "warn", valid: "good", unused: "idle" };
const WORST_FIRST = ["bad", "warn", "good", "idle"];

/** @typedef {import("./store.js").Store} Store */

/** @param {Store} store @returns {Child} */
export function certificates(store) {
  const all = store.certificates;
  if ("failure" in all) return section("Certificates", "", h("p", { class: "notice" }, `The certificates could not be listed: ${all.failure}`));
  if (all.length === 0) return null;
  const rank = (/** @type {Certificate} */ certificate) => WORST_FIRST.indexOf(TONES[certificate.state]);
  const shown = all.toSorted((a, b) => rank(a) - rank(b)).slice(0, MAX_ROWS);
  const more = all.length - shown.length;
  return section("Certificates", "worst first",
    table(["Certificate", "Source", "State", "Expires", "Renews", ">"], shown.map((certificate) => row(store, certificate))),
    more > 0 && h("p", { class: "quiet" }, `And ${count(more, "more certificate")}: tagway certs lists them all.`));
}

/** @param {Store} store @param {Certificate} certificate @returns {import("./widgets.js").Row} */
function row(store, certificate) {
  const { name, source, hosts, expires, renews, last_error } = certificate;
  const tone = TONES[certificate.state];
  return {
    tone,
    cells: [
      [h("b", {}, name), h("div", {}, quiet(hosts.join(", ")))],
      source,
      state(tone, certificate.state),
      expires && fromNow(expires, "ago"),
      renews && fromNow(renews, "overdue"),
      store.canWrite && certificate.renewable && renewControl(store, certificate),
    ],
    note: last_error,
  };
}

/** @param {string} time @param {string} past The word that follows a span that has passed. */
function fromNow(time, past) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  const length = Math.abs(seconds);
  const span = length < 2 * DAY_SECONDS ? duration(length) : count(Math.floor(length / DAY_SECONDS), "day");
  return h("time", { datetime: time, title: time }, seconds < 0 ? `${span} ${past}` : `in ${span}`);
}

/** @param {Store} store @param {Certificate} certificate */
function renewControl(store, { name, hosts, services, serial, state: condition }) {
  const onclick = () => confirmWrite({
    title: `Renew ${name}`,
    body: h("p", {}, `tagway gets a new certificate for ${hosts.join(", ")} now, and every replica changes to it.`,
      serial && " The old one serves until then.", " A public CA limits how often it issues the same certificate."),
    verb: "Renew it",
    async write() {
      await call(`certificates/${encodeURIComponent(hosts[0])}/renew`, "POST");
      await store.readCertificates();
    },
  });
  const attributes = { class: "small", "aria-label": `Renew ${name}`, onclick };
  return writeButton(services, "Renew", attributes, condition === "renewing" && "It is being renewed");
}
