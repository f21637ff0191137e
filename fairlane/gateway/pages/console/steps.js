// The step budget and row limit of each model, which can change while the server runs.

import { call } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { count } from "../shared/format.js";
import { wholeNumber } from "../shared/inputs.js";
import { session } from "../shared/session.js";
import { actionColumn, button, card, column, numberColumn, table, twoLines } from "../shared/widgets.js";

const SETTINGS = [
  { name: "max_num_seqs", label: "Sequences a step" },
  { name: "max_num_batched_tokens", label: "Tokens a step" },
];

const change = (entry, overrides, role) =>
  openForm({
    title: `Steps of ${entry.model}`,
    text: `Every replica with the role ${role} follows, also after a restart. No request is lost.`,
    done: `The steps of ${entry.model} are changed.`,
    fields: SETTINGS.map(({ name, label }) => ({
      name,
      label,
      kind: wholeNumber(1),
      value: overrides[entry.model]?.[name],
      empty: count(entry.at_start[name]),
      hint: `The buffers were sized for up to ${count(entry.maximum[name])}`,
    })),
    submit: (values, changes) => call("PATCH", "admin/settings", { ...changes, model: entry.model }),
  });

const putBack = () =>
  openForm({
    title: "Put back every model's steps?",
    text: "Each replica goes back to the values that it started with.",
    action: "Put back",
    done: "The steps are as they were at the start.",
    submit: () => call("PATCH", "admin/settings", Object.fromEntries(SETTINGS.map(({ name }) => [name, null]))),
  });

const valueColumn = ({ name, label }) =>
  numberColumn(label, (entry) =>
    twoLines(count(entry[name]), entry[name] !== entry.at_start[name] && `${count(entry.at_start[name])} at the start`),
  );

export const stepsCard = ({ data, overrides, role }) =>
  card(
    "Steps",
    session.mayChange && Object.keys(overrides).length > 0 && button("Put all back", putBack),
    table(
      [
        column("Model", (entry) => entry.model),
        ...SETTINGS.map(valueColumn),
        session.mayChange && actionColumn((entry) => button("Change", () => change(entry, overrides, role))),
      ],
      data,
      { key: (entry) => entry.model, empty: "No model that generates text is loaded." },
    ),
  );
