// One tenant's page, and its tabs.

import { adapterList } from "../shared/adapters.js";
import { call, get } from "../shared/api.js";
import { pricesInForce } from "../shared/billing.js";
import { openForm } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { compact, count, isoMonth, time, words } from "../shared/format.js";
import { text } from "../shared/inputs.js";
import { invoiceView } from "../shared/invoice.js";
import { keysView } from "../shared/keys.js";
import { limitsTable } from "../shared/limits.js";
import { region } from "../shared/region.js";
import { requestList } from "../shared/requests.js";
import { go, session } from "../shared/session.js";
import { usageCharts, usageView } from "../shared/usage.js";
import { button, card, column, danger, facts, heading, link, moneyStat, primary, stats } from "../shared/widgets.js";
import { tenantBatches } from "./batches.js";
import { planLink } from "./links.js";
import { addCredit, paymentsView } from "./payments.js";
import { ownPrices } from "./prices.js";
import { planField, tenantSettings } from "./settings.js";
import { refusalReason, standingBadge } from "./standing.js";

const pathOf = (id) => `admin/tenants/${id}`;
const load = (id) => get(pathOf(id), { used: true, deleted: true });
const mayChange = (tenant) => session.mayChange && !tenant.deleted;

// It always sends the state that it names, whatever the page last saw.
const setSuspended = (id, suspended) =>
  openForm({
    title: `${suspended ? "Suspend" : "Resume"} ${id}?`,
    action: suspended ? "Suspend" : "Resume",
    isDanger: suspended,
    text: suspended ? "Its keys are refused until it is resumed." : "Its keys work again at once.",
    done: (tenant) => `The tenant ${id} is ${tenant.suspended ? "suspended" : "resumed"}.`,
    submit: () => call("PATCH", pathOf(id), { suspended }),
  });

const edit = (tenant, plans) =>
  openForm({
    title: `Name and plan of ${tenant.id}`,
    done: `The tenant ${tenant.id} is saved.`,
    fields: [
      { name: "name", label: "Name", kind: text, value: tenant.name, empty: "Optional" },
      planField(plans, tenant.plan),
    ],
    submit: (_, changes) => call("PATCH", pathOf(tenant.id), changes),
  });

function remove(id) {
  const read = (typed) => {
    if (typed !== id) throw new Error(`Type ${id} to go on.`);
    return typed;
  };
  openForm({
    title: `Delete ${id}?`,
    action: "Delete tenant",
    isDanger: true,
    done: `The tenant ${id} is deleted.`,
    text: "Its keys stop working, and its files, batches and adapters are erased. Its invoices stay, and its id cannot be used again.",
    fields: [{ name: "id", label: "Type its id to confirm", kind: { read }, isWide: true }],
    submit: () => call("DELETE", pathOf(id)),
    then: (_, wasOpen) => wasOpen && go("/tenants"),
  });
}

function header(tenant) {
  const { id, refused, suspended } = tenant;
  return [
    heading(
      tenant.name ?? id,
      mayChange(tenant) && [
        button(suspended ? "Resume" : "Suspend", () => setSuspended(id, !suspended)),
        tenant.prepaid && primary("Add credit", () => addCredit(tenant)),
      ],
    ),
    h(
      "p.quiet",
      standingBadge(tenant),
      ` ${id} · ${tenant.prepaid ? "prepaid" : "invoiced"}`,
      tenant.plan && [" · on the plan ", planLink(tenant.plan)],
    ),
    refused &&
      h(
        "p.problem",
        refused.count === 1
          ? "Its last request was refused,"
          : `Its last ${count(refused.count)} requests were refused, the latest`,
        ` at ${time(refused.last_at, { seconds: true })}. ${refusalReason(refused)}.`,
      ),
  ];
}

function summary(id) {
  async function loadBills() {
    const [tenant, present] = await Promise.all([load(id), get(`${pathOf(id)}/invoice`)]);
    const month = isoMonth(-1, present.period.from_inclusive.slice(0, 10));
    return { tenant, present, month, last: await get(`${pathOf(id)}/invoice`, { month }) };
  }
  const render = ({ tenant, present, month, last }) =>
    stats(
      tenant.prepaid
        ? moneyStat("Balance", tenant.used.balance)
        : moneyStat("Spend today", tenant.used.spend_today, "Since midnight UTC"),
      moneyStat("Spend this month", tenant.used.spend_this_month, `${compact(tenant.used.tokens_this_month)} tokens`),
      moneyStat("Owes for this month", present.due, link(`/tenants/${id}/invoices`, "See the invoice")),
      moneyStat("Due for last month", last.due, link(`/tenants/${id}/invoices?month=${month}`, "See the invoice")),
    );
  return [
    region(loadBills, render),
    usageCharts(`${pathOf(id)}/usage`, "Spend", { withTotals: false }),
    card(
      "Use of its limits",
      null,
      region(() => load(id), limitsTable),
    ),
  ];
}

const settings = (id) =>
  region(
    () => Promise.all([load(id), get("admin/plans")]),
    ([tenant, { data: plans }]) => [
      card(
        "Tenant",
        mayChange(tenant) && [
          button("Edit", () => edit(tenant, plans), { "aria-label": "Edit name and plan" }),
          danger("Delete", () => remove(id)),
        ],
        facts([
          ["Name", tenant.name ?? "None"],
          ["Plan", tenant.plan ? planLink(tenant.plan) : "No plan"],
          ["Created", time(tenant.created_at)],
          ["Metadata", Object.keys(tenant.metadata).length > 0 && JSON.stringify(tenant.metadata)],
        ]),
      ),
      tenantSettings(
        tenant,
        plans.find((plan) => plan.id === tenant.plan),
      ),
    ],
  );

const prices = (id) => [
  card(
    "Prices in force",
    null,
    region(
      () => get(`${pathOf(id)}/prices`),
      (found) =>
        pricesInForce(
          found.data,
          found.discount_percent,
          column("Set by", (row) => words(row.source)),
        ),
    ),
  ),
  region(
    () => load(id),
    (tenant) => ownPrices(pathOf(id), id, tenant, mayChange(tenant)),
  ),
];

const NO_ADAPTERS = "This tenant has no adapters.";

const TABS = [
  ["", "Summary", summary],
  ["usage", "Usage", (id) => usageView(`${pathOf(id)}/usage`, "Spend")],
  ["invoices", "Invoices", (id) => invoiceView(`${pathOf(id)}/invoice`)],
  ["credits", "Credits", paymentsView],
  ["keys", "Keys", (id) => keysView(`${pathOf(id)}/keys`, id, session.mayChange)],
  ["requests", "Requests", (id) => requestList("admin/ledger", { tenant: id })],
  ["batches", "Batches", tenantBatches],
  ["adapters", "Adapters", (id) => adapterList(`${pathOf(id)}/adapters`, session.mayChange, NO_ADAPTERS)],
  ["prices", "Prices", prices],
  ["settings", "Settings", settings],
];

let top = null; // it is kept from tab to tab, so that the page does not jump

export function tenantPage(id, tabPath = "") {
  if (top?.id !== id || !top.element.isConnected) top = { id, element: region(() => load(id), header) };
  const current = TABS.find(([path]) => path === tabPath) ?? TABS[0];
  const tab = (each) =>
    h("a", { href: `#/tenants/${id}/${each[0]}`, "aria-current": each === current && "page" }, each[1]);
  return [top.element, h("nav.tabs", { "aria-label": "Tenant" }, TABS.map(tab)), current[2](id)];
}
