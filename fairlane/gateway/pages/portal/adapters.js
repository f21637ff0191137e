// The tenant's own LoRA adapters, and the form that uploads one.

import { adapterList } from "../shared/adapters.js";
import { cutShort, get, send } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { file, oneOf } from "../shared/inputs.js";
import { region } from "../shared/region.js";
import { actions, code, note, primary, toolbar } from "../shared/widgets.js";

const UPLOAD_TIMEOUT_MS = 3_600_000;

async function submit(values) {
  const body = new FormData();
  for (const [name, value] of Object.entries(values)) body.append(name, value);
  const reply = await send("POST", "v1/adapters", { body, signal: AbortSignal.timeout(UPLOAD_TIMEOUT_MS) });
  return reply.json().catch(cutShort);
}

const upload = (models) =>
  openForm({
    title: "Upload an adapter",
    text: "Choose the two files that PEFT saved. An adapter that has the same name is replaced.",
    action: "Upload",
    done: (adapter) => `The adapter ${adapter.name} is ready.`,
    fields: [
      { name: "name", label: "Name", kind: { read: String }, hint: "Requests give it as their model" },
      { name: "model", label: "Base model", kind: oneOf(models.map(({ id }) => [id, id])) },
      { name: "config", label: "Config", kind: file(".json"), hint: "adapter_config.json", isWide: true },
      {
        name: "weights",
        label: "Weights",
        kind: file(".safetensors"),
        hint: "adapter_model.safetensors",
        isWide: true,
      },
    ],
    submit,
  });

function introduction({ data }) {
  const models = data.filter((model) => model.takes_adapters);
  if (!models.length) return note("None of the models that this key may use takes adapters.");
  return toolbar(
    note("Only this account can use its adapters. Give one's name as ", code("model"), ", at its base model's price."),
    actions(primary("Upload adapter", () => upload(models))),
  );
}

export const adapters = () => [
  region(() => get("v1/models"), introduction),
  adapterList("v1/adapters", true, "There are no adapters yet."),
];
