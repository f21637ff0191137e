// Plans: the settings and prices that many tenants share.

import { call, get } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { identifier, text } from "../shared/inputs.js";
import { limitsText } from "../shared/limits.js";
import { region } from "../shared/region.js";
import { go, session } from "../shared/session.js";
import { button, column, danger, heading, link, note, panel, primary, table, twoLines } from "../shared/widgets.js";
import { ownPrices } from "./prices.js";
import { BILLING, planSettings } from "./settings.js";

const nameField = (value) => ({ name: "name", label: "Name", kind: text, value, empty: "Optional" });
const tenantsLink = (plan) => link(`/tenants?plan=${plan.id}`, "Its tenants");

const COLUMNS = [
  column("Plan", (plan) => twoLines(link(`/plans/${plan.id}`, plan.name ?? plan.id), plan.name && plan.id)),
  column("Billing", (plan) =>
    twoLines(BILLING.show(plan.prepaid ?? false), plan.discount_percent && `${plan.discount_percent}% discount`),
  ),
  column("Limits", (plan) =>
    Object.keys(plan.limits).length ? limitsText(plan.limits).map((line) => h("div", line)) : null,
  ),
  column("Prices", (plan) =>
    Object.keys({ ...plan.prices, ...plan.model_prices }).length ? "Its own" : "The server's",
  ),
  column("Tenants", tenantsLink),
];

const create = () =>
  openForm({
    title: "New plan",
    text: "Its limits and prices come next.",
    action: "Create plan",
    done: (plan) => `The plan ${plan.id} is created.`,
    fields: [{ name: "id", label: "Id", kind: identifier, hint: "It cannot be changed later" }, nameField()],
    submit: (_, changes) => call("POST", "admin/plans", changes),
    then: (plan, wasOpen) => wasOpen && go(`/plans/${plan.id}`),
  });

function details(plan) {
  const path = `admin/plans/${plan.id}`;
  const rename = () =>
    openForm({
      title: `Rename the plan ${plan.id}`,
      fields: [nameField(plan.name)],
      submit: (values) => call("PATCH", path, values),
    });
  const remove = () =>
    openForm({
      title: `Delete the plan ${plan.id}?`,
      text: "Only a plan with no tenants can be deleted.",
      action: "Delete plan",
      isDanger: true,
      done: `The plan ${plan.id} is deleted.`,
      submit: () => call("DELETE", path),
      then: (_, wasOpen) => wasOpen && go("/plans"),
    });
  return [
    heading(plan.name ?? plan.id, session.mayChange && [button("Rename", rename), danger("Delete", remove)]),
    note(
      `A change applies at once to each tenant on the plan ${plan.id} that has not set its own value. `,
      tenantsLink(plan),
    ),
    planSettings(plan),
    ownPrices(path, `the plan ${plan.id}`, plan, session.mayChange),
  ];
}

export function plansPage(id) {
  if (id) return region(() => get(`admin/plans/${id}`), details);
  return [
    heading("Plans", session.mayChange && primary("New plan", create)),
    panel(
      region(
        () => get("admin/plans"),
        ({ data }) =>
          table(COLUMNS, data, {
            empty: "There are no plans yet. A plan gives many tenants the same limits and prices.",
          }),
      ),
    ),
  ];
}
