// Sends requests to the admin API, with the token that this tab has stored.
// Paths are relative to this file, so the dashboard also works under a path prefix.

const API = new URL("../v1/", import.meta.url);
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

/** Returns the status of a failed request, or undefined for any other error. @param {unknown} error */
export const statusOf = (error) => (error instanceof ApiError ? error.status : undefined);

/** Returns this tab's token, which is empty if it has none. */
export const storedToken = () => sessionStorage.getItem(TOKEN_KEY) ?? "";

/** @param {string} token */
export const storeToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

export const forgetToken = () => sessionStorage.removeItem(TOKEN_KEY);

/** @param {string} name */
export const servicePath = (name) => `services/${encodeURIComponent(name)}`;

/** Returns a successful response with its body unread. @param {string} path @param {RequestInit} options */
export async function send(path, options, token = storedToken()) {
  const headers = new Headers(options.body ? { "Content-Type": "application/json" } : {});
  // The browser needs Authorization for itself if the dashboard is behind a route with basic authentication.
  if (token) headers.set("Tagway-Token", token);
  const response = await fetch(API + path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ApiError(0, "tagway does not answer");
  });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({}));
  // The API's own advice for a 401 is about headers and variables, which a person at a browser does not set.
  if (response.status === 401) throw new ApiError(401, token ? "tagway does not accept this tab's token" : "a token is needed");
  throw new ApiError(response.status, problem.detail || `status ${response.status}`);
}

/** Sends and receives JSON. @param {string} path @param {string} method @param {unknown} [body] */
export async function call(path, method = "GET", body, token = storedToken()) {
  const response = await send(path, { method, body: JSON.stringify(body), signal: AbortSignal.timeout(TIMEOUT_MS) }, token);
  return response.json().catch(() => {
    throw new ApiError(0, "tagway's answer was cut off");
  });
}
