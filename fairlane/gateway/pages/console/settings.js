// The settings that a tenant and a plan both have. An empty field takes the plan's value, or else the default.

import { call } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { amount, decimal, fractional, list, oneOf, text, UNLIMITED, wholeNumber } from "../shared/inputs.js";
import { LIMITS, limitText } from "../shared/limits.js";
import { exact } from "../shared/money.js";
import { session } from "../shared/session.js";
import { button, card, facts } from "../shared/widgets.js";

const NOT_SET = "Not set";

export const BILLING = oneOf([
  [false, "Invoiced"],
  [true, "Prepaid"],
]);
const TIER = oneOf([
  ["priority", "Priority"],
  ["default", "Default"],
  ["flex", "Flex"],
]);
const PERCENT = decimal({ max: "100", places: 4 });
const WEIGHT = fractional({ min: "0.001", max: "1000000" });

const amountText = (value) => value && exact(value);
const modelsText = (models) => models?.join(", ") ?? "Every model";

// Each is a form's field, with `usual` for its default and `show` to put a value in words.
const GROUPS = {
  Limits: LIMITS.map(({ name, label, kind }) => ({ name: `limits.${name}`, label, kind, show: limitText })),
  Billing: [
    { name: "prepaid", label: "Billing", kind: BILLING, usual: false, show: BILLING.show },
    {
      name: "billing_day",
      label: "Billing day",
      kind: wholeNumber(1, 31),
      usual: 1,
      hint: "Months begin on it, in UTC",
    },
    {
      name: "discount_percent",
      label: "Discount",
      kind: PERCENT,
      usual: "0",
      show: (n) => `${n}%`,
      hint: "In percent",
    },
    { name: "low_balance", label: "Low balance", kind: amount(), show: amountText, hint: "Webhooks are told at it" },
  ],
  Service: [
    { name: "weight", label: "Weight", kind: WEIGHT, usual: 1, hint: "Its share of a busy server" },
    { name: "default_service_tier", label: "Usual tier", kind: TIER, usual: "default", show: TIER.show },
    { name: "max_service_tier", label: "Highest tier", kind: TIER, usual: "default", show: TIER.show },
    { name: "models", label: "Models", kind: list(), show: modelsText, hint: "Separated by commas" },
    { name: "cache_group", label: "Cache group", kind: text, hint: "A group shares cached prompts" },
  ],
};

const shown = (setting, value) => setting.show?.(value) ?? String(value ?? NOT_SET);

// Undefined for a setting that a plan does not have.
const valueOf = (document, name) => name.split(".").reduce((part, step) => part?.[step], document);

export const planField = (plans, value) => ({
  name: "plan",
  label: "Plan",
  kind: oneOf(plans.map(({ id, name }) => [id, name ? `${name} (${id})` : id])),
  value,
  empty: "No plan",
});

// `describe(setting)` gives the `own` and `inherited` values, if any, and `unset`: the words for having neither.
function settingCards(path, subject, describe, mayChange) {
  const field = (each) => {
    const { own, inherited, unset } = describe(each);
    const fallback = each.kind.choices && unset !== NOT_SET ? `${unset} (not set)` : unset;
    return { ...each, value: own, empty: inherited === undefined ? fallback : `Plan: ${shown(each, inherited)}` };
  };
  const fact = (each) => {
    const { own, inherited, unset } = describe(each);
    const source =
      inherited !== undefined &&
      h("span.quiet", own === undefined ? " from the plan" : ` in place of the plan's ${shown(each, inherited)}`);
    return [
      each.label,
      own === undefined && !source ? h("span.quiet", unset) : [shown(each, own ?? inherited), source],
    ];
  };
  const edit = (group) =>
    openForm({
      title: `${group} of ${subject}`,
      fields: GROUPS[group].map(field),
      done: `The settings of ${subject} are saved.`,
      text: group === "Limits" && "Type a number, or “No limit”. An empty field shows what then applies.",
      submit: (_, changes) => call("PATCH", path, changes),
    });
  const editButton = (group) =>
    mayChange && button("Edit", () => edit(group), { "aria-label": `Edit ${group.toLowerCase()}` });
  return h(
    "div.pair.groups",
    Object.entries(GROUPS).map(([group, settings]) => card(group, editButton(group), facts(settings.map(fact)))),
  );
}

export function tenantSettings(tenant, plan) {
  function describe(setting) {
    const { name, usual = null } = setting;
    const inherited = valueOf(plan, name);
    const value = valueOf(tenant, name);
    const isOwn = inherited === undefined ? value !== usual : tenant.overrides.includes(name);
    const own = value ?? (name.startsWith("limits.") ? UNLIMITED : undefined);
    return { own: isOwn ? own : undefined, inherited, unset: shown(setting, usual) };
  }
  return settingCards(`admin/tenants/${tenant.id}`, tenant.id, describe, session.mayChange && !tenant.deleted);
}

export function planSettings(plan) {
  const describe = ({ name }) => ({ own: valueOf(plan, name) ?? undefined, unset: NOT_SET });
  return settingCards(`admin/plans/${plan.id}`, `the plan ${plan.id}`, describe, session.mayChange);
}
