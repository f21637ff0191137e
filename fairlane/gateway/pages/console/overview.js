// Revenue, the tenants that are being refused, and this replica's load.

import { get } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { count, time } from "../shared/format.js";
import { region } from "../shared/region.js";
import { periodFilter, usageCharts } from "../shared/usage.js";
import { badge, card, column, heading, link, note, numberColumn, table } from "../shared/widgets.js";
import { tenantLink } from "./links.js";
import { liveCharts } from "./live_charts.js";
import { refusalReason } from "./standing.js";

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

function statusLine(status, isStale) {
  const replicas = status.replicas.length > 1 && ` · ${status.replicas.length} replicas`;
  return [
    h(
      "p.quiet",
      !isStale && badge(status.ready ? "ready" : "not_ready"),
      ` ${status.model} · ${status.backend} · version ${status.version}`,
      replicas,
      " · ",
      link("/performance", "Why is it slow?"),
    ),
    !status.store_answers && h("p.problem", "The store of tenants and usage does not answer."),
    status.drift.length > 0 &&
      h(
        "p.problem",
        `The replicas disagree on: ${status.drift.join(", ")}.`,
        Object.keys(status.drift_values).length > 0 && link("/performance", "See the values"),
      ),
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
    liveCharts(CHARTS),
  ];
}
