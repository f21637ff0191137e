// Tables of prices by model and tier: the server's, a plan's and a tenant's. A change names only its own price.

import { call, Failure, get } from "../shared/api.js";
import { PRICE_COLUMNS } from "../shared/billing.js";
import { openForm } from "../shared/dialog.js";
import { words } from "../shared/format.js";
import { amount, oneOf, text } from "../shared/inputs.js";
import { currency } from "../shared/money.js";
import { region } from "../shared/region.js";
import { session } from "../shared/session.js";
import { actionColumn, button, card, column, danger, heading, note, table } from "../shared/widgets.js";

const EVERY_MODEL = "*";
const TIERS = ["default", "priority", "flex", "batch"];
const PRICE = amount({ max: "1000000000", places: 12 });

const modelName = (model) => (model === EVERY_MODEL ? "Every model" : model);
const nameOf = (row) => `the ${row.tier} price for ${row.model === EVERY_MODEL ? "every model" : row.model}`;

const priceFields = (row) => [
  { name: "input", label: "Prompt", kind: PRICE, value: row?.input },
  { name: "output", label: "Output", kind: PRICE, value: row?.output },
  { name: "cached", label: "Cached prompt", kind: PRICE, value: row?.cached, empty: "The same as the prompt" },
];

// `save(model, tier, price)` merges a price into the table, or with null removes it.
function priceCard({ title, subject, byModel, save, mayChange, empty }) {
  const rows = Object.keys(byModel)
    .sort()
    .flatMap((model) =>
      TIERS.filter((tier) => byModel[model][tier]).map((tier) => ({ model, tier, ...byModel[model][tier] })),
    );
  const shared = {
    text: `In ${currency.code}, for a million tokens. No past bill changes.`,
    done: `The prices of ${subject} are saved.`,
  };
  const add = () =>
    openForm({
      ...shared,
      title: `New price of ${subject}`,
      fields: [
        { name: "model", label: "Model", kind: text, empty: "Every model" },
        { name: "tier", label: "Tier", kind: oneOf(TIERS.map((tier) => [tier, words(tier)])) },
        priceFields(),
      ],
      submit({ model, tier, ...price }) {
        if (byModel[model ?? EVERY_MODEL]?.[tier])
          throw new Failure(409, { param: "tier", message: "This tier has a price already. Edit that one." });
        return save(model ?? EVERY_MODEL, tier, price);
      },
    });
  const edit = (row) =>
    openForm({
      ...shared,
      title: `Edit ${nameOf(row)}`,
      fields: priceFields(row),
      submit: (_, changes) => save(row.model, row.tier, changes),
    });
  const remove = (row) =>
    openForm({
      title: `Remove ${nameOf(row)}?`,
      text: "The next price that fits applies. If there is none, requests cost nothing, and prepaid tenants are refused.",
      action: "Remove price",
      isDanger: true,
      done: shared.done,
      submit: () => save(row.model, row.tier, null),
    });
  const columns = [
    column("Model", (row) => modelName(row.model)),
    column("Tier", (row) => words(row.tier)),
    PRICE_COLUMNS,
    mayChange && actionColumn((row) => [button("Edit", () => edit(row)), danger("Remove", () => remove(row))]),
  ];
  return card(title, mayChange && button("Add a price", add), table(columns, rows, { key: nameOf, empty }));
}

// `owner` is a tenant or a plan.
export const ownPrices = (path, subject, owner, mayChange) =>
  priceCard({
    title: "Its own prices",
    subject,
    mayChange,
    empty: "It has no prices of its own.",
    byModel: { [EVERY_MODEL]: owner.prices, ...owner.model_prices },
    save: (model, tier, price) =>
      call(
        "PATCH",
        path,
        model === EVERY_MODEL ? { prices: { [tier]: price } } : { model_prices: { [model]: { [tier]: price } } },
      ),
  });

export const pricesPage = () => [
  heading("Prices"),
  note(
    "For a million tokens. A tenant's own prices come first, then its plan's, then these. A tier with no price takes the default tier's.",
  ),
  region(
    () => get("admin/prices"),
    ({ prices }) =>
      priceCard({
        title: "The server's prices",
        subject: "the server",
        byModel: prices,
        mayChange: session.mayChange,
        empty: "No price is set, so requests cost nothing unless a plan or a tenant has one.",
        save: (model, tier, price) => call("PUT", "admin/prices", { prices: { [model]: { [tier]: price } } }),
      }),
  ),
];
