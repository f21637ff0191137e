// The console's pages, and who may sign in to it.

import { call } from "../shared/api.js";
import { words } from "../shared/format.js";
import { setCurrency } from "../shared/money.js";
import { lookUpForm, requestDetails, requestList } from "../shared/requests.js";
import { session } from "../shared/session.js";
import { start } from "../shared/shell.js";
import { usageView } from "../shared/usage.js";
import { button, heading } from "../shared/widgets.js";
import { adminKeysPage } from "./admin_keys.js";
import { auditPage } from "./audit.js";
import { batchesPage } from "./batches.js";
import { tenantLink } from "./links.js";
import { modelsPage } from "./models.js";
import { overviewPage } from "./overview.js";
import { correct } from "./payments.js";
import { performancePage } from "./performance.js";
import { plansPage } from "./plans.js";
import { pricesPage } from "./prices.js";
import { tenantPage } from "./tenant.js";
import { tenantsPage } from "./tenants.js";
import { webhooksPage } from "./webhooks.js";

async function identify(key) {
  const { name, role } = await call("GET", "admin/key", undefined, key);
  setCurrency((await call("GET", "admin/prices", undefined, key)).currency);
  return {
    title: name,
    subtitle: words(role),
    mayChange: role !== "viewer",
    isOwner: role === "owner",
    refreshMs: 5000,
  };
}

function requestsPage(id) {
  const buttons = (row) =>
    session.mayChange && row.outcome !== "correction" && button("Correct this bill", () => correct(row.tenant, row));
  return [
    heading("Requests"),
    lookUpForm(id),
    id ? requestDetails(`admin/requests/${id}`, { tenantLink, buttons }) : requestList("admin/ledger", {}, tenantLink),
  ];
}

start({
  name: "console",
  keyLabel: "Admin key",
  keyHint: "The server prints the first admin key when it first starts. This tab remembers the key until it is closed.",
  wrongKey: "That is not an admin key of this server. A tenant's key signs in at /portal.",
  identify,
  pages: () => [
    ["", "Overview", overviewPage],
    ["performance", "Performance", performancePage],
    ["tenants", "Tenants", (id, tab) => (id ? tenantPage(id, tab) : tenantsPage())],
    [
      "usage",
      "Usage",
      () => [
        heading("Usage of all tenants"),
        usageView("admin/usage", "Revenue", ["day", "month", "model", "tier", "outcome"]),
      ],
    ],
    ["requests", "Requests", requestsPage],
    ["models", "Models", modelsPage],
    ["plans", "Plans", plansPage],
    ["prices", "Prices", pricesPage],
    ["batches", "Batches", batchesPage],
    ["audit", "Audit log", auditPage],
    session.isOwner && ["admin-keys", "Admin keys", adminKeysPage],
    session.isOwner && ["webhooks", "Webhooks", webhooksPage],
  ],
});
