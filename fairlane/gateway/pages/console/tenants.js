// The list of tenants, which the server searches and pages, and the form for a new one.

import { call, get } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { compact, plural } from "../shared/format.js";
import { identifier, text } from "../shared/inputs.js";
import { LIMITS, limitText } from "../shared/limits.js";
import { money } from "../shared/money.js";
import { warn } from "../shared/notices.js";
import { pagedRegion } from "../shared/region.js";
import { go, parameter, session } from "../shared/session.js";
import {
  column,
  filter,
  heading,
  link,
  note,
  numberColumn,
  panel,
  primary,
  table,
  toolbar,
  twoLines,
} from "../shared/widgets.js";
import { planLink, tenantLink } from "./links.js";
import { BILLING, planField } from "./settings.js";
import { standingBadge } from "./standing.js";

const PAGE_ROWS = 50;
const TYPING_PAUSE_MS = 200;
const SHOWN = [
  ["", "Present tenants"],
  ["refused", "Those being refused"],
  ["deleted", "Deleted ones too"],
];

const COLUMNS = [
  column("Tenant", (tenant) => twoLines(tenantLink(tenant.id, tenant.name ?? tenant.id), tenant.name && tenant.id)),
  column("Status", (tenant) =>
    twoLines(standingBadge(tenant), tenant.refused && `${plural(tenant.refused.count, "refusal")} in a row`),
  ),
  column("Plan", (tenant) => tenant.plan && planLink(tenant.plan)),
  numberColumn("Tokens this month", (tenant) => compact(tenant.used.tokens_this_month)),
  numberColumn("Spend today", (tenant) => money(tenant.used.spend_today)),
  numberColumn("Spend this month", (tenant) => money(tenant.used.spend_this_month)),
  numberColumn("Balance", (tenant) => (tenant.prepaid ? money(tenant.used.balance) : null)),
];

async function create() {
  const [{ data: plans }, { settings }] = await Promise.all([get("admin/plans"), get("admin/status")]);
  const chosenPlan = (fields) => plans.find((plan) => plan.id === fields.plan.text);
  const limitField = ({ name, label, kind }) => ({
    name: `limits.${name}`,
    label,
    kind,
    empty(fields) {
      const limits = chosenPlan(fields)?.limits ?? {};
      return name in limits ? `Plan: ${limitText(limits[name])}` : `Default: ${limitText(settings[`default_${name}`])}`;
    },
  });
  openForm({
    title: "New tenant",
    action: "Create tenant",
    done: (tenant) => `The tenant ${tenant.id} is created.`,
    fields: [
      { name: "id", label: "Id", kind: identifier, hint: "It cannot be changed later" },
      { name: "name", label: "Name", kind: text, empty: "Optional" },
      planField(plans),
      {
        name: "prepaid",
        label: "Billing",
        kind: BILLING,
        empty: (fields) => (chosenPlan(fields)?.prepaid ? "Plan: Prepaid" : "Default: Invoiced"),
      },
      "Limits",
      LIMITS.map(limitField),
    ],
    submit: (_, changes) => call("POST", "admin/tenants", changes),
    then: (tenant, wasOpen) => wasOpen && go(`/tenants/${tenant.id}`),
  });
}

export function tenantsPage() {
  const load = (after) =>
    get("admin/tenants", {
      used: true,
      limit: PAGE_ROWS,
      after,
      search: parameter("search"),
      plan: parameter("plan"),
      refused: parameter("show") === "refused",
      deleted: parameter("show") === "deleted",
    });
  const tenants = pagedRegion(load, (rows) => table(COLUMNS, rows, { empty: "No tenant matches." }));
  let timer;
  function searchSoon() {
    clearTimeout(timer);
    timer = setTimeout(tenants.restart, TYPING_PAUSE_MS);
  }
  let opening = null;
  const open = () =>
    (opening ??= create()
      .catch((failure) => warn(`New tenant: ${failure.message}`))
      .finally(() => (opening = null)));
  return [
    heading("Tenants", session.mayChange && primary("New tenant", open)),
    toolbar(
      filter("Search", "search", searchSoon, { type: "search", placeholder: "Id or name", event: "oninput" }),
      filter("Show", "show", tenants.restart, { choices: SHOWN }),
    ),
    parameter("plan") && note(`Only those on the plan ${parameter("plan")}. `, link("/tenants", "Show all")),
    panel(tenants),
  ];
}
