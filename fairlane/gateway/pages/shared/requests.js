// The latest requests, and all that is on record of one.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count, duration, plural, time, words } from "./format.js";
import { limitLabel } from "./limits.js";
import { exact, money } from "./money.js";
import { pagedRegion, region } from "./region.js";
import { go } from "./session.js";
import {
  badge,
  card,
  code,
  column,
  facts,
  gauge,
  labelled,
  link,
  numberColumn,
  panel,
  table,
  twoLines,
} from "./widgets.js";

const PAGE_ROWS = 25;
const PHASES = {
  prepare_ms: "Reading and tokenizing",
  queue_ms: "Waiting in the queue",
  prefill_ms: "Prefill",
  decode_ms: "Decode",
  throttled_ms: "Held back by a limit",
};

const requestLink = (id) => link(`/requests/${id}`, code(id));

// `tenantLink` is given where the rows may be of several tenants.
const requestTable = (rows, tenantLink) =>
  table(
    [
      column("Request", (row) => twoLines(requestLink(row.request_id), time(row.finished_at, { seconds: true }))),
      tenantLink && column("Tenant", (row) => tenantLink(row.tenant)),
      column("Outcome", (row) => twoLines(badge(row.outcome), row.limit && `Limit: ${limitLabel(row.limit)}`)),
      column("Tier", (row) => row.tier || null),
      numberColumn("Prompt", (row) => count(row.prompt_tokens)),
      numberColumn("Output", (row) => count(row.completion_tokens)),
      numberColumn("Cost", (row) => money(row.cost)),
    ],
    rows,
    { key: (row) => row.request_id, empty: "There are no requests to show." },
  );

export function requestList(path, query, tenantLink) {
  return panel(
    pagedRegion(
      (after) => get(path, { ...query, order: "desc", limit: PAGE_ROWS, after }),
      (rows) => requestTable(rows, tenantLink),
    ),
  );
}

export function lookUpForm(id) {
  const input = h("input", {
    value: id,
    required: true,
    placeholder: "req_… or chatcmpl-…",
    autocomplete: "off",
    spellcheck: "false",
  });
  function onsubmit(event) {
    event.preventDefault();
    go(`/requests/${encodeURIComponent(input.value.trim())}`);
  }
  return h("form.toolbar.search", { onsubmit }, labelled("Request id", input), h("button", "Look up"));
}

function timing(row) {
  const phase = ([name, label]) => [
    label,
    row[name] !== null && [
      duration(row[name]),
      gauge(label, Math.min(1, row[name] / (row.duration_ms || 1)), { isLimit: false }),
    ],
  ];
  return h("div.phases", facts([...Object.entries(PHASES).map(phase), ["In all", duration(row.duration_ms)]]));
}

const bill = (row) =>
  facts([
    ["Prompt tokens", `${count(row.prompt_tokens - row.cached_tokens)} at ${exact(row.input_price)} a million`],
    ["Cached prompt tokens", `${count(row.cached_tokens)} at ${exact(row.cached_price)} a million`],
    ["Output tokens", `${count(row.completion_tokens)} at ${exact(row.output_price)} a million`],
    ["Discount", row.discount_percent !== "0" && `${row.discount_percent}%`],
    ["Cost", row.cost === null ? "It had no price" : h("strong", exact(row.cost), row.prepaid && ", from the balance")],
  ]);

// `buttons(row)` gives what can be done about the request.
export function requestDetails(path, { tenantLink, buttons } = {}) {
  return region(
    () => get(path),
    (row) => [
      card(
        "Request",
        buttons?.(row),
        facts([
          ["Id", code(row.request_id)],
          ["Tenant", tenantLink?.(row.tenant)],
          ["Outcome", badge(row.outcome)],
          ["Finish reason", row.finish_reason && words(row.finish_reason)],
          ["Slowed or cut short by", row.limit && limitLabel(row.limit)],
          ["Model", row.model && `${row.model}, ${row.tier} tier`],
          ["Alias", row.alias],
          ["Adapter", row.adapter && code(row.adapter)],
          ["Key", row.key && [row.key_name, " ", code(row.key)]],
          ["End user", row.user],
          ["Prompt cache key", row.prompt_cache_key],
          ["Preempted", row.preemptions && plural(row.preemptions, "time")],
          ["Client's request id", row.client_request_id && code(row.client_request_id)],
          ["Retry of", row.retry_of && requestLink(row.retry_of)],
          ["Batch", row.batch_id && code(row.batch_id)],
          ["Started", time(row.started_at, { seconds: true })],
          ["Finished", time(row.finished_at, { seconds: true })],
        ]),
      ),
      h("div.pair", card("Bill", null, bill(row)), card("Time", null, timing(row))),
      row.other_tries.length > 0 && card("Other tries of the same request", null, requestTable(row.other_tries)),
    ],
  );
}
