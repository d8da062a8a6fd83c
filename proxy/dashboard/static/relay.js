// Reads the admin API's event stream once for each token, and passes its events to every tab that has that token.
// A browser opens at most six connections to a host, so a stream for each tab would leave none for reads and writes.
// The stream is read with fetch, since EventSource cannot send a token.

import { ApiError, send } from "./api.js";

/** Traffic is reported every second, so a stream that is silent for this long is dead. */
const IDLE_TIMEOUT_MS = 10_000;
const INITIAL_BACKOFF_MS = 500;
const MAX_BACKOFF_MS = 5000;
/** The streams leave two of the browser's six connections free. */
const MAX_STREAMS = 4;

/**
 * A message to a tab: an event, or why there are none. `refused` means that the token was not accepted.
 * @typedef {{name: string, data: string} | {down: string, refused?: boolean}} Notice
 */

export class Relay {
  /** @type {Map<string, SharedStream>} */ #streams = new Map();

  /** Serves one tab. The tab posts its token to follow that token's stream, and null to stop. @param {MessagePort} tab */
  serve(tab) {
    tab.onmessage = ({ data: token }) => {
      this.#leave(tab);
      if (token !== null) this.#join(tab, token);
    };
  }

  /** @param {MessagePort} tab @param {string} token */
  #join(tab, token) {
    if (!this.#streams.has(token) && this.#streams.size >= MAX_STREAMS) {
      tab.postMessage({ down: `other tabs already use ${MAX_STREAMS} different tokens, so close the tabs of one` });
      return;
    }
    const stream = this.#streams.get(token) ?? new SharedStream(token);
    this.#streams.set(token, stream);
    stream.add(tab);
  }

  /** Also drops the streams that have no tabs left. @param {MessagePort} tab */
  #leave(tab) {
    for (const [token, stream] of this.#streams) {
      stream.remove(tab);
      if (stream.hasEnded) this.#streams.delete(token);
    }
  }
}

/** One token's stream, which reconnects with backoff until its last tab leaves or the token is refused. */
class SharedStream {
  /** @type {Set<MessagePort>} */ #tabs = new Set();
  #ended = new AbortController();
  /** The latest `hello` or failure, which a tab that joins later needs first. @type {Notice | undefined} */
  #greeting;

  /** @param {string} token */
  constructor(token) {
    this.#follow(token);
  }

  get hasEnded() {
    return this.#ended.signal.aborted;
  }

  /** @param {MessagePort} tab */
  add(tab) {
    this.#tabs.add(tab);
    if (this.#greeting) tab.postMessage(this.#greeting);
  }

  /** @param {MessagePort} tab */
  remove(tab) {
    this.#tabs.delete(tab);
    if (this.#tabs.size === 0) this.#ended.abort();
  }

  /** @param {Notice} notice */
  #tell(notice) {
    if ("down" in notice || notice.name === "hello") this.#greeting = notice;
    for (const tab of this.#tabs) tab.postMessage(notice);
  }

  /** @param {string} token */
  async #follow(token) {
    let backoff = INITIAL_BACKOFF_MS;
    while (!this.hasEnded) {
      try {
        await read(token, this.#ended.signal, (name, data) => {
          backoff = INITIAL_BACKOFF_MS;
          this.#tell({ name, data });
        });
        this.#tell({ down: "tagway closed the stream" });
      } catch (error) {
        const refused = error instanceof ApiError && error.status === 401;
        this.#tell({ down: error instanceof ApiError ? error.message : "the connection broke", refused });
        if (refused) this.#ended.abort();
      }
      await new Promise((resolve) => setTimeout(resolve, backoff));
      backoff = Math.min(backoff * 2, MAX_BACKOFF_MS);
    }
  }
}

/** @param {string} token @param {AbortSignal} ended @param {(name: string, data: string) => void} onEvent */
async function read(token, ended, onEvent) {
  const connection = new AbortController();
  const close = () => connection.abort();
  ended.addEventListener("abort", close, { signal: connection.signal });
  let idleTimer = setTimeout(close, IDLE_TIMEOUT_MS);
  try {
    const { body } = await send("events", { signal: connection.signal }, token);
    const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
    let partialLine = "";
    let name = "";
    while (reader) {
      const { done, value } = await reader.read();
      if (done) return;
      clearTimeout(idleTimer);
      idleTimer = setTimeout(close, IDLE_TIMEOUT_MS);
      const lines = (partialLine + value).split("\n");
      partialLine = lines.pop() ?? "";
      for (const line of lines) {
        if (line.startsWith("event:")) name = line.slice("event:".length).trim();
        if (line.startsWith("data:")) onEvent(name, line.slice("data:".length));
      }
    }
  } finally {
    clearTimeout(idleTimer);
    close();
  }
}
