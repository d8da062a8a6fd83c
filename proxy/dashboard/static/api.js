// Sends requests to the admin API, with the token that this tab has stored.
// Paths are relative, so the dashboard also works under a path prefix.

const TOKEN_KEY = "tagway-token";
const TIMEOUT_MS = 30_000;

/** A failed request. The status is 0 if no response arrived. */
export class ApiError extends Error {
  /** @param {number} status @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

/** @param {string} token */
export const storeToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

/** @param {string} name */
export const servicePath = (name) => `services/${encodeURIComponent(name)}`;

/** Returns a successful response with its body unread. @param {string} path @param {RequestInit} options */
export async function send(path, options) {
  const headers = new Headers(options.body ? { "Content-Type": "application/json" } : {});
  if (hasToken()) headers.set("Authorization", `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`);
  const response = await fetch(`v1/${path}`, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError(0, "tagway does not answer");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  throw new ApiError(response.status, problem.detail || `status ${response.status}`);
}

/** Sends and receives JSON. @param {string} path @param {string} method @param {unknown} [body] */
export async function call(path, method = "GET", body) {
  const response = await send(path, { method, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.json();
}
