// The models that the server has, and the aliases that lead to them.

import { call, get } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { bytes, count, words } from "../shared/format.js";
import { oneOf, text, wholeNumber } from "../shared/inputs.js";
import { region } from "../shared/region.js";
import { session } from "../shared/session.js";
import {
  actionColumn,
  badge,
  button,
  column,
  danger,
  heading,
  note,
  numberColumn,
  panel,
  primary,
  table,
  twoLines,
} from "../shared/widgets.js";
import { aliasCard, editAlias } from "./aliases.js";
import { stepsCard } from "./steps.js";

const QUANTIZATIONS = ["int8", "int4", "fp8"].map((name) => [name, name]);
const REFRESH_MS = 2000;

const load = () =>
  openForm({
    title: "Load a model",
    text: "Every replica loads it, and the other models serve on meanwhile.",
    action: "Load model",
    done: (entry) => `${entry.name} is being loaded.`,
    fields: [
      {
        name: "model",
        label: "Model",
        kind: { read: String },
        hint: "A name on the Hugging Face hub, or a folder on the server",
        isWide: true,
      },
      { name: "name", label: "Name for clients", kind: text, empty: "The same" },
      { name: "revision", label: "Revision", kind: text, empty: "The latest" },
      { name: "quantization", label: "Quantization", kind: oneOf(QUANTIZATIONS), empty: "As it is stored" },
      { name: "max_model_len", label: "Context, in tokens", kind: wholeNumber(2), empty: "The model's own" },
    ],
    submit: (values) => call("POST", "admin/models", values),
  });

function unload({ name, status }, aliases) {
  const users = aliases.filter((alias) => alias.targets.some((target) => target.model === name));
  const hasFailed = status === "failed";
  openForm({
    title: `${hasFailed ? "Clear" : "Unload"} ${name}?`,
    text: hasFailed
      ? "Its entry goes. A replica that did load it unloads it."
      : [
          "Its open requests finish. New ones are refused, and so are those for tenants' adapters of it.",
          users.length > 0 && ` These aliases lead to it: ${users.map((alias) => alias.name).join(", ")}.`,
        ],
    action: hasFailed ? "Clear entry" : "Unload model",
    isDanger: true,
    done: hasFailed ? `The entry of ${name} is cleared.` : `${name} is being unloaded.`,
    submit: () => call("DELETE", `admin/models/${encodeURIComponent(name)}`),
  });
}

const modelTable = (models, aliases) =>
  table(
    [
      column("Model", (entry) => twoLines(entry.name, entry.model !== entry.name && entry.model)),
      column("Status", (entry) => twoLines(badge(entry.status), entry.error)),
      column("Task", (entry) => entry.task && words(entry.task)),
      numberColumn("Context", (entry) => count(entry.max_model_len)),
      numberColumn("Weights", (entry) => bytes(entry.weight_bytes)),
      numberColumn("KV cache", (entry) => bytes(entry.kv_bytes)),
      numberColumn("Open requests", (entry) => count(entry.open_requests)),
      session.mayChange &&
        actionColumn(
          (entry) =>
            entry.status !== "draining" &&
            danger(entry.status === "failed" ? "Clear" : "Unload", () => unload(entry, aliases)),
        ),
    ],
    models,
    { key: (entry) => entry.name, empty: "No model is loaded." },
  );

export function modelsPage() {
  const render = ([{ data: models }, { data: aliases }, settings]) => [
    heading(
      "Models",
      session.mayChange && [
        models.length > 0 && button("New alias", () => editAlias(null, models, aliases)),
        primary("Load a model", load),
      ],
    ),
    note("Statuses, memory and shadow reports are those of the replica that answers."),
    panel(modelTable(models, aliases)),
    aliases.length
      ? aliases.map((alias) => aliasCard(alias, models, aliases))
      : panel(table([], [], { empty: "There are no aliases. One is a name that you can point at other models." })),
    stepsCard(settings),
  ];
  return region(() => Promise.all([get("admin/models"), get("admin/aliases"), get("admin/settings")]), render, REFRESH_MS);
}
