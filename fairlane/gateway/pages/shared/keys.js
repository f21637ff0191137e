// A tenant's API keys, for an admin or for the tenant itself.

import { call, get, savedKey } from "./api.js";
import { openForm } from "./dialog.js";
import { h } from "./dom.js";
import { time } from "./format.js";
import { futureTime, list, oneOf, someOf, text } from "./inputs.js";
import { LIMITS, limitsText, limitText } from "./limits.js";
import { showSecret } from "./notices.js";
import { region } from "./region.js";
import { parameter, session } from "./session.js";
import {
  actionColumn,
  actions,
  badge,
  button,
  code,
  column,
  danger,
  filter,
  panel,
  primary,
  table,
  toolbar,
  twoLines,
} from "./widgets.js";

const SCOPES = [
  ["inference", "Run the model"],
  ["usage", "Read usage and invoices"],
  ["keys", "Manage keys"],
  ["adapters", "Manage adapters"],
];
const DEFAULT_SCOPES = ["inference", "usage", "adapters"];
const GRACE = [
  [3600, "In an hour"],
  [86_400, "In a day"],
  [7 * 86_400, "In a week"],
  [0, "At once"],
];

export const LOST_SECRET =
  "A key may have been made all the same, and its secret cannot be shown again. Look for it in the list, and revoke it before you make another.";

const nameOf = (key) =>
  [key.name && `“${key.name}”`, key.last_chars && `…${key.last_chars}`].filter(Boolean).join(" ") || key.id;
const isSignedInWith = (key) => key.id === session.key?.id;

// A key that a tenant makes takes what is left empty from the key that made it.
function keyFields(key, maker) {
  const scopes = SCOPES.filter(([scope]) => session.key?.scopes.includes(scope) ?? true);
  return [
    { name: "name", label: "Name", kind: text, value: key?.name, empty: "Unnamed" },
    {
      name: "expires_at",
      label: "Expires",
      kind: futureTime,
      value: key?.expires_at,
      empty: maker?.expires_at ? time(maker.expires_at) : "Never",
      hint: "Such as 30 days, or a UTC date",
    },
    { name: "scopes", label: "It may", kind: someOf(scopes), value: key?.scopes ?? DEFAULT_SCOPES },
    {
      name: "models",
      label: "Models",
      kind: list(),
      value: key?.models,
      empty: maker?.models?.join(", ") ?? "Every model",
      isWide: true,
    },
    "The key's own limits",
    LIMITS.map(({ name, label, kind }) => ({
      name: `limits.${name}`,
      label,
      kind,
      value: key?.limits[name],
      empty: limitText(maker?.limits[name]),
    })),
  ];
}

export function keysView(path, tenantId, mayChange) {
  const reveal = (key) => showSecret(`New key ${nameOf(key)} for ${tenantId}.`, key.key);

  const issue = () =>
    openForm({
      title: `New key for ${tenantId}`,
      fields: keyFields(null, session.key),
      action: "Issue key",
      ifUncertain: LOST_SECRET,
      then: reveal,
      submit: ({ scopes }, changes) => call("POST", path, { scopes, ...changes }),
    });

  const edit = (key) =>
    openForm({
      title: `Edit the key ${nameOf(key)}`,
      fields: keyFields(key),
      done: `The key ${nameOf(key)} of ${tenantId} is saved.`,
      submit: (_, changes) => call("PATCH", `${path}/${key.id}`, changes),
    });

  const rotate = (key) =>
    openForm({
      title: `Rotate the key ${nameOf(key)}`,
      text: "A new key takes over its settings and limits.",
      action: "Rotate key",
      ifUncertain: LOST_SECRET,
      fields: [{ name: "grace_seconds", label: "The old key stops working", kind: oneOf(GRACE), isWide: true }],
      submit: (values) => call("POST", `${path}/${key.id}/rotate`, values),
      then(successor) {
        if (isSignedInWith(key)) {
          savedKey.set(successor.key);
          session.key = successor;
        }
        reveal(successor);
      },
    });

  const revoke = (key) =>
    openForm({
      title: `Revoke the key ${nameOf(key)}?`,
      action: "Revoke key",
      isDanger: true,
      done: `The key ${nameOf(key)} of ${tenantId} is revoked.`,
      text: [
        "It stops working at once, and its requests in progress end. This cannot be undone.",
        isSignedInWith(key) && " You signed in with it, so you will be signed out.",
      ],
      submit: () => call("DELETE", `${path}/${key.id}`),
    });

  const columns = [
    column("Key", (key) =>
      twoLines(
        [
          key.name ?? "Unnamed",
          " ",
          key.last_chars && code(`…${key.last_chars}`),
          isSignedInWith(key) && [" ", badge("signed_in")],
        ],
        [code(key.id), h("div", `Made ${time(key.created_at)}`)],
      ),
    ),
    column("Status", (key) =>
      twoLines(
        badge(key.status),
        key.revoked_at
          ? time(key.revoked_at)
          : key.expires_at && `${key.status === "expired" ? "Ended" : "Ends"} ${time(key.expires_at)}`,
      ),
    ),
    column("Access", (key) =>
      twoLines(key.scopes.join(", "), [
        key.models && h("div", `Models: ${key.models.join(", ")}`),
        limitsText(key.limits).map((line) => h("div", line)),
      ]),
    ),
    column("Last used", (key) => (key.last_used_at ? time(key.last_used_at) : "Never"), "unbroken"),
    mayChange &&
      actionColumn(
        (key) =>
          key.status !== "revoked" && [
            button("Edit", () => edit(key)),
            key.status === "active" && button("Rotate", () => rotate(key)),
            danger("Revoke", () => revoke(key)),
          ],
      ),
  ];
  const keys = region(
    () => get(path, { revoked: parameter("revoked") }),
    ({ data }) => table(columns, data.toReversed(), { empty: "There are no keys yet." }),
  );
  return [
    toolbar(
      filter("Show", "revoked", keys.reload, {
        choices: [
          ["", "Not revoked"],
          ["true", "All keys"],
        ],
      }),
      actions(mayChange && primary("New key", issue)),
    ),
    panel(keys),
  ];
}
