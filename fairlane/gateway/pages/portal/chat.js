// A streamed chat completion, and its bill.

import { cutShort, Failure, get } from "../shared/api.js";

const LOOK_UP_WAITS_MS = [200, 400, 800, 1600, 3200];

// The JSON of each of the reply's server-sent events.
export async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(cutShort);
    if (done) throw new Failure(0, { message: "The reply was cut off." });
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Failure(500, chunk.error);
      yield chunk;
    }
  }
}

// The request's record, or null. That of a stopped reply is written a moment after the connection closes.
export async function recordOf(requestId) {
  for (const waitMs of LOOK_UP_WAITS_MS) {
    const record = await get(`v1/requests/${requestId}`).catch(() => null);
    if (record) return record;
    await new Promise((resolve) => setTimeout(resolve, waitMs));
  }
  return null;
}
