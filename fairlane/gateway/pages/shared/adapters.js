// A tenant's LoRA adapters, for the tenant and for an admin.

import { call, get } from "./api.js";
import { openForm } from "./dialog.js";
import { bytes, count, time } from "./format.js";
import { pagedRegion } from "./region.js";
import { actionColumn, badge, code, column, danger, numberColumn, panel, table, twoLines } from "./widgets.js";

const PAGE_ROWS = 25;

const remove = (path, { name }) =>
  openForm({
    title: `Delete the adapter ${name}?`,
    text: "Its weights are erased. Requests that are running finish, and new ones that name it are refused.",
    action: "Delete adapter",
    isDanger: true,
    done: `The adapter ${name} is deleted.`,
    submit: () => call("DELETE", `${path}/${encodeURIComponent(name)}`),
  });

export function adapterList(path, mayChange, empty) {
  const columns = [
    column("Adapter", (adapter) => code(adapter.name)),
    column("Base model", (adapter) => adapter.model),
    column("Status", (adapter) => twoLines(badge(adapter.status), adapter.status_details)),
    numberColumn("Rank", (adapter) => count(adapter.rank)),
    numberColumn("Size", (adapter) => bytes(adapter.bytes)),
    column("Uploaded", (adapter) => time(adapter.created_at)),
    mayChange && actionColumn((adapter) => danger("Delete", () => remove(path, adapter))),
  ];
  return panel(
    pagedRegion(
      (after) => get(path, { limit: PAGE_ROWS, after }),
      (rows) => table(columns, rows, { empty }),
    ),
  );
}
