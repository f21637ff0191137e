// The admin API. The key is kept for this tab only.

const ROOT = new URL("../..", import.meta.url);  // so that it also works under a proxy's prefix

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const key = {
  get: () => sessionStorage.getItem("key"),
  set: (value) => sessionStorage.setItem("key", value),
  clear: () => sessionStorage.removeItem("key"),
};

async function send(method, path, body) {
  const headers = { authorization: `Bearer ${key.get()}` };
  const reply = await fetch(new URL(path, ROOT), {
    method, headers, body: body && JSON.stringify(body), cache: "no-store", signal: AbortSignal.timeout(15000),
  }).catch(() => { throw new Refusal(0, "The server does not answer"); });
  if (reply.ok) return reply;
  const document = await reply.json().catch(() => null);
  throw new Refusal(reply.status, document?.error?.message ?? `The server answered ${reply.status}`);
}

export async function admin(method, path, body) {
  return (await send(method, `admin/${path}`, body)).json();
}

// Each metric's sum over its labels.
export async function totals() {
  const sums = new Map();
  const text = await (await send("GET", "metrics")).text();
  for (const [, name, value] of text.matchAll(/^fairlane:(\w+)(?:\{.*\})? (\S+)$/gm)) {
    sums.set(name, (sums.get(name) ?? 0) + Number(value));
  }
  return sums;
}
