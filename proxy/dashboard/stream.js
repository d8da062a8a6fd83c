// The event stream. It is read by fetch, since EventSource cannot send a token.

import { ApiError, send } from "./api.js";
import { cause } from "./format.js";
import { askForToken } from "./token.js";

/** Traffic is reported every second, so a stream that is silent for this long is dead. */
const SILENCE_MS = 10_000;
const FIRST_PAUSE_MS = 500;
const LONGEST_PAUSE_MS = 5000;

/** @typedef {{[Name in keyof Events]: (event: Events[Name]) => void}} Handlers */

/** Never returns. @param {Handlers} handlers @param {(cause: string) => void} onDown */
export async function follow(handlers, onDown) {
  let pause = FIRST_PAUSE_MS;
  for (;;) {
    try {
      await read((name, data) => {
        pause = FIRST_PAUSE_MS;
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
    await new Promise((resolve) => setTimeout(resolve, pause));
    pause = Math.min(pause * 2, LONGEST_PAUSE_MS);
  }
}

/** @param {(name: string, data: string) => void} onEvent */
async function read(onEvent) {
  const connection = new AbortController();
  const watch = () => setTimeout(() => connection.abort(), SILENCE_MS);
  let watchdog = watch();
  try {
    const { body } = await send("events", { signal: connection.signal });
    const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
    let [rest, name] = ["", ""];
    while (reader) {
      const { done, value } = await reader.read();
      if (done) return;
      clearTimeout(watchdog);
      watchdog = watch();
      const lines = (rest + value).split("\n");
      rest = lines.pop() ?? "";
      for (const line of lines) {
        if (line.startsWith("event:")) name = line.slice("event:".length).trim();
        if (line.startsWith("data:")) onEvent(name, line.slice("data:".length));
      }
    }
  } finally {
    clearTimeout(watchdog);
    connection.abort();
  }
}
