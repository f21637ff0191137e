// Admin keys with names and roles.

import { call, get } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { time, words } from "../shared/format.js";
import { oneOf, text } from "../shared/inputs.js";
import { LOST_SECRET } from "../shared/keys.js";
import { showSecret } from "../shared/notices.js";
import { region } from "../shared/region.js";
import { actionColumn, code, column, danger, heading, note, panel, primary, table } from "../shared/widgets.js";

const ROLES = oneOf([
  ["viewer", "Viewer: only reads"],
  ["operator", "Operator: changes tenants, plans and prices"],
  ["owner", "Owner: also admin keys and webhooks"],
]);

const issue = () =>
  openForm({
    title: "New admin key",
    action: "Issue key",
    ifUncertain: LOST_SECRET,
    fields: [
      { name: "name", label: "Name", kind: text, hint: "The audit log shows it", isWide: true },
      { name: "role", label: "Role", kind: ROLES, isWide: true },
    ],
    submit: (values) => call("POST", "admin/keys", values),
    then: (key) => showSecret(`New admin key for ${key.name}.`, key.key),
  });

const revoke = (key) =>
  openForm({
    title: `Revoke the admin key of ${key.name}?`,
    text: `The key that ends in ${key.last_chars} stops working at once.`,
    action: "Revoke key",
    isDanger: true,
    done: `The admin key of ${key.name} is revoked.`,
    submit: () => call("DELETE", `admin/keys/${key.id}`),
  });

const COLUMNS = [
  column("Name", (key) => key.name),
  column("Role", (key) => words(key.role)),
  column("Key", (key) => code(`…${key.last_chars}`)),
  column("Created", (key) => time(key.created_at)),
  actionColumn((key) => danger("Revoke", () => revoke(key))),
];

export const adminKeysPage = () => [
  heading("Admin keys", primary("New admin key", issue)),
  note(
    "Give each person their own, so that the audit log says who did what. The server's first admin key is not listed.",
  ),
  panel(
    region(
      () => get("admin/keys"),
      ({ data }) => table(COLUMNS, data, { empty: "There are no named admin keys yet." }),
    ),
  ),
];
