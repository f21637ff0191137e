// Why this replica is slow: its latency, its steps, its KV cache, and what each tenant has met.

import { get } from "../shared/api.js";
import { histogram } from "../shared/charts.js";
import { h } from "../shared/dom.js";
import { count, hitRate } from "../shared/format.js";
import { region } from "../shared/region.js";
import { card, column, heading, link, numberColumn, table } from "../shared/widgets.js";
import { driftCard } from "./drift.js";
import { liveCharts } from "./live_charts.js";

const CHARTS = [
  ["Device use, in percent", [["Time in steps", "busy_percent"]], 100],
  ["Step time, in ms", [["Mean", "step_ms"]], 10],
  [
    "Size of a step",
    [
      ["Sequences", "batch_size"],
      ["Tokens", "step_tokens"],
    ],
    4,
  ],
  [
    "KV cache, in percent",
    [
      ["In use", "kv_percent"],
      ["Of that, wasted", "kv_waste_percent"],
    ],
    10,
  ],
  ["Preemptions a second", [["All tenants", "preemptions_per_second"]], 2],
  ["Prefix cache, in percent", [["Hit rate", "hit_percent"]], 100],
  [
    "Requests",
    [
      ["Running", "running"],
      ["Waiting", "waiting"],
    ],
    4,
  ],
  ["Speculative decoding", [["Tokens accepted from a draft", "accepted_per_draft"]], 2],
];

const seconds = (value) => (value >= 1 ? `${count(value)} s` : `${count(1000 * value)} ms`);

function histograms({ histograms: found, slo_ttft_ms, slo_tpot_ms }) {
  const latency = (title, name, sloMs) =>
    histogram(title, found[name], "request", seconds, `SLO ${seconds(sloMs / 1000)}`);
  return h(
    "div.pair.live",
    latency("Time to first token", "first_token_seconds", slo_ttft_ms),
    latency("Time per output token", "output_token_seconds", slo_tpot_ms),
    histogram("Prompt length, in tokens", found.prompt_tokens, "request", count),
    histogram("Output length, in tokens", found.output_tokens, "request", count),
    histogram("Step time", found.step_seconds, "step", seconds),
    histogram("Batch size, in sequences", found.batch_size, "step", count),
  );
}

function tenants(rows) {
  const mean = (name) => (row) => count(Math.round(row[name] / row.requests));
  const columns = [
    column("Tenant", ({ tenant }) => link(`/tenants/${tenant}/usage?by=prompt_cache_key`, tenant)),
    numberColumn("Requests", (row) => count(row.requests)),
    numberColumn("Preemptions", (row) => count(row.preemptions)),
    numberColumn("Mean queue, ms", mean("queue_ms")),
    numberColumn("Mean prompt", mean("prompt_tokens")),
    numberColumn("Mean output", mean("completion_tokens")),
    numberColumn("Hit rate", hitRate),
  ];
  return card(
    "Tenants, the most preempted first",
    null,
    table(columns, rows, { key: (row) => row.tenant, empty: "No request has ended here in the last ten minutes." }),
  );
}

export const performancePage = () => [
  heading("Performance"),
  region(() => get("admin/status"), driftCard),
  h("p.quiet", "The last ten minutes of the replica that answers."),
  region(
    () => get("admin/performance"),
    (found) => [tenants(found.tenants), histograms(found)],
  ),
  h("h2", "Over time"),
  liveCharts(CHARTS),
];
