// Follows the admin API's event stream, and reconnects with backoff when it breaks.
// The stream is read with fetch, since EventSource cannot send a token.

import { ApiError, send } from "./api.js";
import { cause } from "./format.js";
import { askForToken } from "./token.js";

/** Traffic is reported every second, so a stream that is silent for this long is dead. */
const IDLE_TIMEOUT_MS = 10_000;
const INITIAL_BACKOFF_MS = 500;
const MAX_BACKOFF_MS = 5000;

/** @typedef {{[Name in keyof Events]: (event: Events[Name]) => void}} Handlers */

/** Calls a handler for each event, and never returns. @param {Handlers} handlers @param {(cause: string) => void} onDown */
export async function followEvents(handlers, onDown) {
  let backoff = INITIAL_BACKOFF_MS;
  for (;;) {
    try {
      await read((name, data) => {
        backoff = INITIAL_BACKOFF_MS;
        if (Object.hasOwn(handlers, name)) handlers[/** @type {keyof Events} */ (name)](JSON.parse(data));
      });
      onDown("tagway closed the stream");
    } catch (error) {
      if (error instanceof ApiError && error.status === 401) {
        onDown("a token is needed");
        await askForToken(error.message);
        continue;
      }
      onDown(error instanceof ApiError ? cause(error) : "the connection broke");
    }
    await new Promise((resolve) => setTimeout(resolve, backoff));
    backoff = Math.min(backoff * 2, MAX_BACKOFF_MS);
  }
}

/** @param {(name: string, data: string) => void} onEvent */
async function read(onEvent) {
  const connection = new AbortController();
  const startIdleTimer = () => setTimeout(() => connection.abort(), IDLE_TIMEOUT_MS);
  let idleTimer = startIdleTimer();
  try {
    const { body } = await send("events", { signal: connection.signal });
    const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
    let partialLine = "";
    let name = "";
    while (reader) {
      const { done, value } = await reader.read();
      if (done) return;
      clearTimeout(idleTimer);
      idleTimer = startIdleTimer();
      const lines = (partialLine + value).split("\n");
      partialLine = lines.pop() ?? "";
      for (const line of lines) {
        if (line.startsWith("event:")) name = line.slice("event:".length).trim();
        if (line.startsWith("data:")) onEvent(name, line.slice("data:".length));
      }
    }
  } finally {
    clearTimeout(idleTimer);
    connection.abort();
  }
}
