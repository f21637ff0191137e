// Revenue, the tenants that are being refused, and this replica's load.

import { get } from "../shared/api.js";
import { lineChart } from "../shared/charts.js";
import { h } from "../shared/dom.js";
import { count, time } from "../shared/format.js";
import { region } from "../shared/region.js";
import { periodFilter, usageCharts } from "../shared/usage.js";
import { badge, card, column, heading, link, note, numberColumn, table } from "../shared/widgets.js";
import { tenantLink } from "./links.js";
import { refusalReason } from "./standing.js";

const LIVE_REFRESH_MS = 2000;
const WINDOW_S = 600;
const GAP_S = 5; // the server takes a sample every two seconds
const REFUSED_ROWS = 5;

const CHARTS = [
  [
    "Tokens a second",
    [
      ["Output", "output_tokens_per_second"],
      ["Prompt", "prompt_tokens_per_second"],
    ],
    10,
  ],
  [
    "Latency, in ms",
    [
      ["First token", "first_token_ms"],
      ["Token gap", "token_gap_ms"],
    ],
    10,
  ],
  [
    "Requests",
    [
      ["Running", "running"],
      ["Waiting", "waiting"],
    ],
    4,
  ],
  ["KV cache, in percent", [["In use", "kv_percent"]], 10],
];

function liveCharts({ data, now, replica }, isStale) {
  const samples = data.filter((sample) => sample.at >= now - WINDOW_S);
  const present = !isStale && now - samples.at(-1)?.at <= GAP_S ? samples.at(-1) : null;
  const ends = [now - WINDOW_S, now].map((at) => time(at).slice(11));
  const span = { samples, present, fromS: now - WINDOW_S, toS: now, gapS: GAP_S, ends };
  return [
    h(
      "div.pair.live",
      CHARTS.map(([title, lines, least]) => lineChart(title, lines, { ...span, least })),
    ),
    note(`These charts are of the replica ${replica}.`),
  ];
}

function statusLine(status, isStale) {
  const replicas = status.replicas.length > 1 && ` · ${status.replicas.length} replicas`;
  return [
    h(
      "p.quiet",
      !isStale && badge(status.ready ? "ready" : "not_ready"),
      ` ${status.model} · ${status.backend} · version ${status.version}`,
      replicas,
    ),
    !status.store_answers && h("p.problem", "The store of tenants and usage does not answer."),
    status.drift.length > 0 && h("p.problem", `The replicas disagree on: ${status.drift.join(", ")}.`),
  ];
}

function refusedTenants({ data, has_more }) {
  const columns = [
    column("Tenant", (tenant) => tenantLink(tenant.id, tenant.name ?? tenant.id)),
    column("Why", (tenant) => refusalReason(tenant.refused)),
    numberColumn("In a row", (tenant) => count(tenant.refused.count)),
    numberColumn("Latest", (tenant) => time(tenant.refused.last_at, { seconds: true })),
  ];
  return (
    data.length > 0 &&
    card(
      "Tenants being refused",
      null,
      table(columns, data),
      has_more && note(link("/tenants?show=refused", "See them all")),
    )
  );
}

export function overviewPage() {
  const usage = usageCharts("admin/usage", "Revenue");
  return [
    heading("Overview", periodFilter(usage.reload)),
    usage,
    region(() => get("admin/tenants", { refused: true, used: true, limit: REFUSED_ROWS }), refusedTenants),
    h("h2", "The last ten minutes"),
    region(() => get("admin/status"), statusLine),
    region(() => get("admin/history"), liveCharts, LIVE_REFRESH_MS),
  ];
}
