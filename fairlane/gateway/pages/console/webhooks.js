// Webhooks, and the latest messages of each.

import { call, get } from "../shared/api.js";
import { openForm } from "../shared/dialog.js";
import { count, time } from "../shared/format.js";
import { list, someOf, wholeNumber } from "../shared/inputs.js";
import { showSecret } from "../shared/notices.js";
import { region } from "../shared/region.js";
import {
  badge,
  button,
  card,
  code,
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
import { tenantLink } from "./links.js";

const SHOWN_MESSAGES = 10;
const EVENTS = [
  ["limit.threshold", "A limit passes a threshold"],
  ["limit.reached", "A limit is reached"],
  ["balance.low", "A balance is low"],
];

const create = () =>
  openForm({
    title: "New webhook",
    action: "Add webhook",
    ifUncertain:
      "It may have been added all the same, and its secret cannot be shown again. Look for it in the list, and delete it before you add another.",
    fields: [
      {
        name: "url",
        label: "Address",
        kind: { read: String },
        hint: "It begins with https:// or http://",
        isWide: true,
      },
      { name: "events", label: "Tell it when", kind: someOf(EVENTS), value: EVENTS.map(([event]) => event) },
      {
        name: "thresholds",
        label: "Thresholds",
        kind: list(wholeNumber(1, 99)),
        value: [80],
        hint: "In percent of a limit, such as 50, 80",
        isWide: true,
      },
    ],
    submit: (values) => call("POST", "admin/webhooks", values),
    then: (webhook) => showSecret(`Signing secret for ${webhook.url}.`, webhook.secret),
  });

const test = ({ id, url }) =>
  openForm({
    title: "Send a test message?",
    text: `It goes to ${url}.`,
    action: "Send",
    done: "The test message is on its way.",
    submit: () => call("POST", `admin/webhooks/${id}/test`),
  });

const remove = ({ id, url }) =>
  openForm({
    title: "Delete the webhook?",
    text: `Nothing more is sent to ${url}, not even the messages that are waiting.`,
    action: "Delete webhook",
    isDanger: true,
    done: "The webhook is deleted.",
    submit: () => call("DELETE", `admin/webhooks/${id}`),
  });

const MESSAGE_COLUMNS = [
  column("Event", ({ event }) => twoLines(code(event.type), time(event.timestamp, { seconds: true }))),
  column("Tenant", ({ event }) => event.data.tenant && tenantLink(event.data.tenant)),
  column("Status", (message) =>
    twoLines(badge(message.status), message.next_attempt_at && `Next try ${time(message.next_attempt_at)}`),
  ),
  column("Last result", (message) => message.last_result),
  numberColumn("Tries", (message) => count(message.attempts)),
];

async function load() {
  const withMessages = async (webhook) => ({
    ...webhook,
    messages: (await get(`admin/webhooks/${webhook.id}/messages`, { limit: SHOWN_MESSAGES })).data,
  });
  return Promise.all((await get("admin/webhooks")).data.map(withMessages));
}

const webhookCard = (webhook) =>
  card(
    webhook.url,
    [button("Send a test", () => test(webhook)), danger("Delete", () => remove(webhook))],
    table(MESSAGE_COLUMNS, webhook.messages, { empty: "Nothing has been sent yet." }),
    note(`Events: ${webhook.events.join(", ")}. Thresholds: ${webhook.thresholds.join("%, ")}%.`),
  );

export const webhooksPage = () => [
  heading("Webhooks", primary("New webhook", create)),
  region(load, (webhooks) =>
    webhooks.length
      ? webhooks.map(webhookCard)
      : panel(
          table([], [], {
            empty:
              "There are no webhooks. One tells your own systems when a tenant nears a limit, or its balance is low.",
          }),
        ),
  ),
];
