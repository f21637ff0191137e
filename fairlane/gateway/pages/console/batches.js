// The unfinished batches of every tenant, and all those of one.

import { call, get } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { count, time } from "../shared/format.js";
import { pagedRegion } from "../shared/region.js";
import { session } from "../shared/session.js";
import {
  actionColumn,
  badge,
  code,
  column,
  danger,
  gauge,
  heading,
  note,
  numberColumn,
  panel,
  table,
  twoLines,
} from "../shared/widgets.js";
import { tenantLink } from "./links.js";

const CANCELLABLE = ["validating", "in_progress"];

const cancel = (tenantId, batch) =>
  openForm({
    title: `Cancel a batch of ${tenantId}?`,
    text: [code(batch.id), " stops. The lines that have finished are kept, and billed."],
    action: "Cancel batch",
    isDanger: true,
    done: `The batch of ${tenantId} is being cancelled.`,
    submit: () => call("POST", `admin/tenants/${tenantId}/batches/${batch.id}/cancel`),
  });

function progress({ request_counts: { total = 0, completed = 0, failed = 0 } }) {
  return twoLines(
    [`${count(completed)} of ${count(total)}`, failed > 0 && `, ${count(failed)} failed`],
    total > 0 && gauge("Lines done", (completed + failed) / total, { isLimit: false }),
  );
}

function batchList(path, tenantId, empty) {
  const columns = [
    column("Batch", (batch) => twoLines(code(batch.id), batch.endpoint)),
    !tenantId && column("Tenant", (batch) => tenantLink(batch.tenant)),
    column("Status", (batch) => badge(batch.status)),
    numberColumn("Lines", progress),
    column("Created", (batch) => time(batch.created_at)),
    session.mayChange &&
      actionColumn(
        (batch) =>
          CANCELLABLE.includes(batch.status) && danger("Cancel", () => cancel(tenantId ?? batch.tenant, batch)),
      ),
  ];
  return panel(
    pagedRegion(
      (after) => get(path, { after }),
      (rows) => table(columns, rows, { empty }),
    ),
  );
}

export const tenantBatches = (id) => batchList(`admin/tenants/${id}/batches`, id, "This tenant has no batches.");

export const batchesPage = () => [
  heading("Batches"),
  note("Those that have not finished, oldest first. A tenant's page also has its finished ones."),
  batchList("admin/batches", null, "No batch is waiting or running."),
];
