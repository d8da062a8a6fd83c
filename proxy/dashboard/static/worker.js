// The shared worker, which runs one relay for all of a browser's tabs, for as long as any of them is open.
// Unlike Web Locks and service workers, a shared worker needs no HTTPS.

import { Relay } from "./relay.js";

const relay = new Relay();
addEventListener("connect", (event) => relay.serve(/** @type {MessageEvent} */ (event).ports[0]));
