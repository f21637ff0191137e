// The portal's pages, and who may sign in to it. What a key sees depends on its scopes.

import { call } from "../shared/api.js";
import { h } from "../shared/dom.js";
import { invoiceView } from "../shared/invoice.js";
import { keysView } from "../shared/keys.js";
import { setCurrency } from "../shared/money.js";
import { lookUpForm, requestDetails, requestList } from "../shared/requests.js";
import { session } from "../shared/session.js";
import { start } from "../shared/shell.js";
import { usageView } from "../shared/usage.js";
import { code, heading, panel } from "../shared/widgets.js";
import { adapters } from "./adapters.js";
import { overview } from "./overview.js";
import { playground } from "./playground.js";

const REFRESH_MS = 30_000; // each report counts against the tenant's share of the server

async function identify(secret) {
  const { id, name, currency, key } = await call("GET", "v1/account", undefined, secret);
  setCurrency(currency);
  const subtitle = ["Key", key.name, key.last_chars && `…${key.last_chars}`].filter(Boolean).join(" ");
  return { title: name ?? id, subtitle, tenantId: id, key, refreshMs: REFRESH_MS };
}

const PURPOSES = {
  usage: "see usage and invoices",
  keys: "manage keys",
  adapters: "manage adapters",
  inference: "run the model",
};

const lacking = (scope) =>
  panel(
    h(
      "p.empty",
      `The key that you signed in with may not ${PURPOSES[scope]}. Sign in with one that has the scope `,
      code(scope),
      ", or ask the operator of this service for one.",
      scope === "keys" && " Keys lack it unless it is asked for, so that a key that leaks cannot make others.",
    ),
  );

const page = (path, title, scope, content) => [
  path,
  title,
  (...rest) => [heading(title), session.key.scopes.includes(scope) ? content(...rest) : lacking(scope)],
];

start({
  name: "portal",
  keyLabel: "API key",
  keyHint: "Use one of your account's API keys. This tab remembers it until it is closed.",
  wrongKey: "That API key is not valid. Check that it is complete, and has not been revoked.",
  identify,
  pages: () => [
    page("", "Overview", "usage", overview),
    page("usage", "Usage", "usage", () => usageView("v1/usage", "Spend")),
    page("invoices", "Invoices", "usage", () => invoiceView("v1/invoice")),
    page("requests", "Requests", "usage", (id) => [
      lookUpForm(id),
      id ? requestDetails(`v1/requests/${id}`) : requestList("v1/requests"),
    ]),
    page("keys", "Keys", "keys", () => keysView("v1/keys", session.tenantId, true)),
    page("adapters", "Adapters", "adapters", adapters),
    page("playground", "Playground", "inference", playground),
  ],
});
