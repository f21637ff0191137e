// Tables that an admin and a tenant both see: prices in force, and credits or corrections.

import { time, words } from "./format.js";
import { exact } from "./money.js";
import { column, note, numberColumn, table } from "./widgets.js";

export const PRICE_COLUMNS = [
  numberColumn("Prompt", (row) => exact(row.input)),
  numberColumn("Cached prompt", (row) => exact(row.cached ?? row.input)),
  numberColumn("Output", (row) => exact(row.output)),
];

export const pricesInForce = (rows, discountPercent, extraColumn) => [
  table(
    [column("Tier", (row) => words(row.tier)), column("Model", (row) => row.model), PRICE_COLUMNS, extraColumn],
    rows.filter((row) => row.source),
    { key: (row) => `${row.model} ${row.tier}`, empty: "No price is set." },
  ),
  note("Prices are for a million tokens", discountPercent !== "0" && `, before a discount of ${discountPercent}%`, "."),
];

export const entryTable = (entries, empty, ...extraColumns) =>
  table(
    [
      column("When", (entry) => time(entry.created_at)),
      column("Reason", (entry) => entry.reason),
      extraColumns,
      numberColumn("Amount", (entry) => exact(entry.amount)),
    ],
    entries,
    { empty },
  );
