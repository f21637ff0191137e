// Calls the server with the key that signed in. The key is kept for this tab only.

import { h } from "./dom.js";

const TIMEOUT_MS = 15_000;

export const ROOT = new URL(document.documentElement.dataset.root, location.href);

const STORED_AS = `key ${location.pathname}`; // the console and the portal may share an origin
export const savedKey = {
  get: () => sessionStorage.getItem(STORED_AS),
  set: (key) => sessionStorage.setItem(STORED_AS, key),
  clear: () => sessionStorage.removeItem(STORED_AS),
};

// Announces "up" and "down" as calls are answered or not, and "rejected" when the saved key no longer works.
export const connection = new EventTarget();

export class Failure extends Error {
  // The status is 0 if no reply came. `error` is the API's own.
  constructor(status, error) {
    super(
      error?.message ?? (status ? `The server could not be reached (HTTP ${status}).` : "The server does not answer."),
    );
    Object.assign(this, { status, code: error?.code, param: error?.param });
  }

  // The message, with the API's name for a parameter replaced by the page's.
  naming(label) {
    return this.param && this.message.startsWith(`${this.param} `)
      ? label + this.message.slice(this.param.length)
      : this.message;
  }

  // A change that failed in this way may have been made.
  get isUncertain() {
    return this.status === 0 || this.status >= 500;
  }
}

// Resolves when the reply's headers have come.
export async function send(
  method,
  path,
  { body, key = savedKey.get(), signal = AbortSignal.timeout(TIMEOUT_MS) } = {},
) {
  const isForm = body instanceof FormData; // whose content type the browser writes
  const headers = { authorization: `Bearer ${key}`, ...(!isForm && { "content-type": "application/json" }) };
  const reply = await fetch(new URL(path, ROOT), {
    method,
    headers,
    body: isForm ? body : JSON.stringify(body),
    cache: "no-store",
    signal,
  }).catch(() => null);
  if (signal.reason?.name === "AbortError") throw signal.reason;
  const error = reply?.ok ? null : (await reply?.json().catch(() => null))?.error;
  connection.dispatchEvent(new Event(reply && (reply.status < 500 || error) ? "up" : "down"));
  if (reply?.ok) return reply;
  if (reply?.status === 401 && key === savedKey.get()) connection.dispatchEvent(new Event("rejected"));
  throw new Failure(reply?.status ?? 0, error);
}

export const cutShort = () => Promise.reject(new Failure(0));

export const call = async (method, path, body, key) => (await send(method, path, { body, key })).json().catch(cutShort);

// Parameters with no value are left out.
function withQuery(path, parameters = {}) {
  const query = String(new URLSearchParams(Object.entries(parameters).filter(([, value]) => value)));
  return query ? `${path}?${query}` : path;
}

export const get = (path, parameters) => call("GET", withQuery(path, parameters));

export async function download(path, parameters, fileName) {
  const href = URL.createObjectURL(await (await send("GET", withQuery(path, parameters))).blob().catch(cutShort));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), TIMEOUT_MS);
}
