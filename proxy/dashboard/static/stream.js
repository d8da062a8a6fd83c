// Follows the admin API's events through the relay that the browser's tabs share.
// Where a browser has no shared workers, each tab runs a relay of its own, and only while it is visible.

import { storedToken } from "./api.js";
import { Relay } from "./relay.js";
import { demandToken } from "./token.js";

/** The relay reports an event or a failure more often than this, so a longer silence means that its worker has died. */
const RELAY_TIMEOUT_MS = 20_000;

const WORKER_FILE = new URL("worker.js", import.meta.url).href;
/** The Content-Security-Policy takes a script's URL only from a Trusted Types policy. This one makes no other URL. */
const WORKER_URL = window.trustedTypes?.createPolicy("worker", { createScriptURL: () => WORKER_FILE }).createScriptURL("") ?? WORKER_FILE;

/** @typedef {{[Name in keyof Events]: (event: Events[Name]) => void}} Handlers */

/** Calls a handler for each event. @param {Handlers} handlers @param {(cause: string) => void} onDown */
export function followEvents(handlers, onDown) {
  new Subscription(handlers, onDown).join();
}

class Subscription {
  #handlers;
  #onDown;
  /** @type {MessagePort | undefined} */ #port;
  #isShared = "SharedWorker" in window;
  #awaitsToken = false;
  #silenceTimer = 0;

  /** @param {Handlers} handlers @param {(cause: string) => void} onDown */
  constructor(handlers, onDown) {
    this.#handlers = handlers;
    this.#onDown = onDown;
    addEventListener("pagehide", () => this.#leave());
    addEventListener("pageshow", (event) => event.persisted && this.join());
    document.addEventListener("visibilitychange", () => this.#isShared || this.join());
  }

  join() {
    this.#leave();
    if (this.#awaitsToken || (document.hidden && !this.#isShared)) return;
    this.#port = this.#isShared ? this.#connectToWorker() : ownRelay();
    this.#port.onmessage = ({ data }) => this.#receive(data);
    this.#port.postMessage(storedToken());
    this.#watchForSilence();
  }

  #leave() {
    clearTimeout(this.#silenceTimer);
    if (!this.#port) return;
    this.#port.onmessage = null;
    this.#port.postMessage(null);
    this.#port = undefined;
  }

  #connectToWorker() {
    try {
      const worker = new SharedWorker(WORKER_URL, { type: "module" });
      worker.onerror = () => {
        this.#isShared = false;
        this.join();
      };
      return worker.port;
    } catch {
      // A browser's privacy settings can forbid shared workers.
      this.#isShared = false;
      return ownRelay();
    }
  }

  #watchForSilence() {
    clearTimeout(this.#silenceTimer);
    this.#silenceTimer = setTimeout(() => {
      this.#onDown("no event has arrived for a while");
      this.join();
    }, RELAY_TIMEOUT_MS);
  }

  /** @param {import("./relay.js").Notice} notice */
  #receive(notice) {
    this.#watchForSilence();
    if ("down" in notice) {
      this.#onDown(notice.down);
      if (notice.refused) this.#waitForToken();
    } else if (Object.hasOwn(this.#handlers, notice.name)) {
      this.#handlers[/** @type {keyof Events} */ (notice.name)](JSON.parse(notice.data));
    }
  }

  async #waitForToken() {
    this.#leave();
    this.#awaitsToken = true;
    await demandToken();
    this.#awaitsToken = false;
    this.join();
  }
}

function ownRelay() {
  const { port1, port2 } = new MessageChannel();
  new Relay().serve(port2);
  return port1;
}
