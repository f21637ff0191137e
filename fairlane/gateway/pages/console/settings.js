// The settings that a tenant and a plan both have. An empty field falls back to the plan's value, or else to the default.

import { call } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { h } from "../shared/dom.js";
import { amount, decimal, fractional, list, oneOf, text, UNLIMITED, wholeNumber } from "../shared/inputs.js";
import { LIMITS, limitText } from "../shared/limits.js";
import { exact } from "../shared/money.js";
import { session } from "../shared/session.js";
import { button, card, facts } from "../shared/widgets.js";

const NOT_SET = "Not set";

export const BILLING = oneOf([[false, "Invoiced"], [true, "Prepaid"]]);
const TIER = oneOf([["priority", "Priority"], ["default", "Default"], ["flex", "Flex"]]);

const setting = (name, label, kind, usual, show = kind.show ?? String, hint = "") => ({ name, label, kind, usual, show, hint });

const GROUPS = {
  Limits: LIMITS.map(({ name, label, kind }) => setting(`limits.${name}`, label, kind, null, limitText)),
  Billing: [
    setting("prepaid", "Billing", BILLING, false),
    setting("billing_day", "Billing day", wholeNumber(1, 31), 1, String, "The day on which a month begins, in UTC"),
    setting("discount_percent", "Discount", decimal({ max: "100", places: 4 }), "0", (percent) => `${percent}%`, "In percent"),
    setting("low_balance", "Low balance", amount(), null, (value) => (value === null ? NOT_SET : exact(value)), "Webhooks are told at this balance"),
  ],
  Service: [
    setting("weight", "Weight", fractional({ min: "0.001", max: "1000000" }), 1, String, "Its share of a busy server"),
    setting("default_service_tier", "Usual tier", TIER, "default"),
    setting("max_service_tier", "Highest tier", TIER, "default"),
    setting("models", "Models", list(), null, (models) => models?.join(", ") ?? "Every model", "Separated by commas"),
    setting("cache_group", "Cache group", text, null, (group) => group ?? "None", "Tenants in one group share cached prompts"),
  ],
};

// Undefined for a setting that a plan does not have.
const valueOf = (document, name) => name.split(".").reduce((part, step) => part?.[step], document);

export const planField = (plans, value) => ({ name: "plan", label: "Plan", kind: oneOf(plans.map(({ id, name }) => [id, name ? `${name} (${id})` : id])), value, empty: "No plan" });

// `describe(setting)` gives { own, inherited }, each undefined where there is none, and `unset`: the words for having neither.
function settingCards(path, subject, describe, mayChange) {
  const field = (each) => {
    const { own, inherited, unset } = describe(each);
    return { ...each, value: own, empty: inherited === undefined ? unset + (each.kind.choices && unset !== NOT_SET ? " (not set)" : "") : `Plan: ${each.show(inherited)}` };
  };
  const fact = (each) => {
    const { own, inherited, unset } = describe(each);
    const source = inherited !== undefined && h("span.quiet", own === undefined ? " from the plan" : ` in place of the plan's ${each.show(inherited)}`);
    return [each.label, own === undefined && !source ? h("span.quiet", unset) : [each.show(own ?? inherited), source]];
  };
  const edit = (group) => openForm({
    title: `${group} of ${subject}`, fields: GROUPS[group].map(field), done: `The settings of ${subject} are saved.`,
    text: group === "Limits" && "Type a number, or “No limit”. An empty field shows what then applies.",
    submit: (_, changes) => call("PATCH", path, changes),
  });
  const editButton = (group) => mayChange && button("Edit", () => edit(group), { "aria-label": `Edit ${group.toLowerCase()}` });
  return h("div.pair.groups", Object.entries(GROUPS).map(([group, settings]) => card(group, editButton(group), facts(settings.map(fact)))));
}

export function tenantSettings(tenant, plan) {
  function describe({ name, usual, show }) {
    const inherited = valueOf(plan, name);
    const value = valueOf(tenant, name);
    const isOwn = inherited === undefined ? value !== usual : tenant.overrides.includes(name);
    const own = value ?? (name.startsWith("limits.") ? UNLIMITED : undefined);
    return { own: isOwn ? own : undefined, inherited, unset: show(usual) };
  }
  return settingCards(`admin/tenants/${tenant.id}`, tenant.id, describe, session.mayChange && !tenant.deleted);
}

export function planSettings(plan) {
  const describe = ({ name }) => ({ own: valueOf(plan, name) ?? undefined, unset: NOT_SET });
  return settingCards(`admin/plans/${plan.id}`, `the plan ${plan.id}`, describe, session.mayChange);
}
