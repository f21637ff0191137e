// An alias's card, with its targets and its shadow report, and the form that sets it.

import { call, Failure } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { count, duration, NONE, percent } from "../shared/format.js";
import { fractional, oneOf, text, wholeNumber } from "../shared/inputs.js";
import { session } from "../shared/session.js";
import { badge, button, card, column, danger, facts, numberColumn, table } from "../shared/widgets.js";

const MAX_TARGETS = 16;

const pathOf = (name) => `admin/aliases/${encodeURIComponent(name)}`;
const withoutNulls = (object) => Object.fromEntries(Object.entries(object).filter(([, value]) => value !== null));

function targetFields(target, index, choices) {
  const field = (name, label, kind, empty) => ({
    name: `target${index}.${name}`,
    label: `${label} ${index + 1}`,
    kind,
    value: target[name],
    empty,
  });
  return [
    `Target ${index + 1}`,
    field("model", "Model", choices, index > 0 && "None"),
    field("weight", "Weight", fractional({ max: "1000000000" }), "1"),
    field("min_prompt_tokens", "Fewest prompt tokens", wholeNumber(0, 1e9), "Any"),
    field("max_prompt_tokens", "Most prompt tokens", wholeNumber(1, 1e9), "Any"),
  ];
}

// `alias` is null for a new one. The form has room for one target more than the alias has.
export function editAlias(alias, models, aliases) {
  const targets = [...(alias?.targets ?? [{}]), {}].slice(0, MAX_TARGETS);
  const names = [
    ...models.filter(({ status }) => ["ready", "loading"].includes(status)).map(({ name }) => name),
    ...[...targets, alias?.shadow].map((each) => each?.model),
  ];
  const choices = oneOf([...new Set(names.filter(Boolean))].map((name) => [name, name]));
  function submit(values) {
    if (!alias && aliases.some((each) => each.name === values.name))
      throw new Failure(409, { message: "There is an alias of this name. Edit that one.", param: "name" });
    const { model, percent: share } = values.shadow;
    return call("PUT", pathOf(alias?.name ?? values.name), {
      targets: targets
        .map((target, index) => withoutNulls({ ...target, ...values[`target${index}`] }))
        .filter((target) => target.model),
      shadow: model && { model, share: share === undefined ? alias.shadow.share : (share ?? 100) / 100 },
    });
  }
  openForm({
    title: alias ? `The alias ${alias.name}` : "New alias",
    text: "Weights divide conversations between the targets, and each conversation stays with its target.",
    action: alias ? "Save" : "Create alias",
    done: ({ name }) => `The alias ${name} is saved.`,
    fields: [
      !alias && { name: "name", label: "Name", kind: text, hint: "Clients give it as their model", isWide: true },
      targets.map((target, index) => targetFields(target, index, choices)),
      "Shadow traffic",
      { name: "shadow.model", label: "Shadow model", kind: choices, value: alias?.shadow?.model, empty: "None" },
      {
        name: "shadow.percent",
        label: "Percent of requests",
        kind: fractional({ max: "100" }),
        value: alias?.shadow && Number((100 * alias.shadow.share).toPrecision(12)),
        empty: "100",
        hint: "Copies are never billed",
      },
    ],
    submit,
  });
}

const remove = ({ name }) =>
  openForm({
    title: `Delete the alias ${name}?`,
    text: "Requests that name it are refused, unless a model has the same name. Its models stay loaded.",
    action: "Delete alias",
    isDanger: true,
    done: `The alias ${name} is deleted.`,
    submit: () => call("DELETE", pathOf(name)),
  });

function promptsText({ min_prompt_tokens: least, max_prompt_tokens: most }) {
  if (!most) return least ? `${count(least)} tokens or more` : "Any length";
  return least ? `${count(least)} to ${count(most)} tokens` : `Up to ${count(most)} tokens`;
}

function targetTable({ targets }, models) {
  const total = targets.reduce((sum, target) => sum + target.weight, 0);
  const isByWeightAlone = targets.every((target) => !target.min_prompt_tokens && !target.max_prompt_tokens);
  return table(
    [
      column("Target", (target) => target.model),
      column("Status", (target) => badge(models.find(({ name }) => name === target.model)?.status ?? "not_loaded")),
      column("Prompts", promptsText),
      numberColumn("Weight", (target) => String(target.weight)),
      isByWeightAlone && numberColumn("Share", (target) => percent(target.weight / total)),
    ],
    targets,
    { key: (target) => `${target.model} ${target.min_prompt_tokens}` },
  );
}

function shadowReport({ shadow, shadow_report: report }) {
  const latency = (side, name) =>
    ["p50", "p95"].map((cut) => duration(Math.round(report[side][`${name}_${cut}_ms`]))).join(" and ");
  const compared = (name) =>
    report.compared ? `${latency("shadow", name)}, against ${latency("primary", name)} live` : NONE;
  return facts([
    ["Shadow model", `${shadow.model}, on ${percent(shadow.share)} of requests`],
    ["Copies", `${count(report.compared)} compared, ${count(report.dropped)} dropped, ${count(report.failed)} failed`],
    ["Same reply", percent(report.agreement)],
    ["Common prefix", percent(report.prefix_agreement)],
    ["First token, p50 and p95", compared("first_token")],
    ["Whole reply, p50 and p95", compared("total")],
  ]);
}

export function aliasCard(alias, models, aliases) {
  const element = card(
    `Alias ${alias.name}`,
    session.mayChange && [
      button("Edit", () => editAlias(alias, models, aliases)),
      danger("Delete", () => remove(alias)),
    ],
    targetTable(alias, models),
    alias.shadow && shadowReport(alias),
  );
  element.dataset.key = alias.name; // so that a refresh cannot move the focus to another alias's buttons
  return element;
}
