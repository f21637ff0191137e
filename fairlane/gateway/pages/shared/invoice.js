// An invoice for any period, with every digit. Printing the page prints only the invoice.

import { download, get } from "./api.js";
import { h } from "./dom.js";
import { count, isoMonth, monthName, periodText, plural, words } from "./format.js";
import { exact } from "./money.js";
import { warn } from "./notices.js";
import { region } from "./region.js";
import { parameter } from "./session.js";
import { actions, button, column, facts, filter, note, numberColumn, table, toolbar, twoLines } from "./widgets.js";

const LISTED_MONTHS = 24;
const KINDS = { input: "Prompt tokens", cached: "Cached prompt tokens", output: "Output tokens" };

const COLUMNS = [
  column("Item", (line) => twoLines(KINDS[line.kind] ?? words(line.kind), line.description ?? line.model)),
  column("Tier", (line) => line.tier),
  numberColumn("Tokens", (line) => count(line.tokens)),
  numberColumn("Price per million", (line) =>
    line.tokens && line.unit_price === null ? "No price" : exact(line.unit_price),
  ),
  numberColumn("Discount", (line) => (line.discount_percent === "0" ? null : `${line.discount_percent}%`)),
  numberColumn("Amount", (line) => exact(line.amount)),
];

function query() {
  const time_zone = parameter("time_zone");
  if (parameter("month") !== "dates") return { month: parameter("month"), time_zone };
  return { from: parameter("from"), to: parameter("to"), time_zone };
}

const render = (invoice) =>
  h(
    "article.card.invoice",
    { "aria-label": "Invoice" },
    h(
      "header",
      h(
        "div",
        h("h2", `Invoice for ${invoice.name ? `${invoice.name} (${invoice.tenant})` : invoice.tenant}`),
        h("p.quiet", periodText(invoice.period)),
      ),
    ),
    table(COLUMNS, invoice.lines, { empty: "Nothing was billed in this period." }),
    facts([
      ["Total", exact(invoice.total)],
      ["Paid from the prepaid balance", exact(invoice.paid_from_balance)],
      ["Due", exact(invoice.due)],
    ]),
    note(
      `${plural(invoice.requests, "request")}. Amounts are in ${invoice.currency}, and are not rounded.`,
      invoice.unpriced_requests > 0 &&
        ` ${plural(invoice.unpriced_requests, "request")} had no price, and cost nothing.`,
      Date.parse(invoice.period.to_exclusive) <= Date.now()
        ? ""
        : " The period has not ended, so the total may still change.",
    ),
  );

export function invoiceView(path) {
  const invoice = region(() => get(path, query()), render);
  const dates = [
    filter("From", "from", invoice.reload, { type: "date" }),
    filter("Up to, not including", "to", invoice.reload, { type: "date" }),
  ];
  const showDates = () => dates.forEach((each) => (each.hidden = parameter("month") !== "dates"));
  const months = Array.from({ length: LISTED_MONTHS }, (_, index) => isoMonth(-index)).map((month) => [
    month,
    monthName(month),
  ]);
  const choices = [["", "Current period"], ...months, ["dates", "Other dates…"]];

  async function save() {
    const asked = query();
    const { tenant, period } = await get(path, asked);
    await download(
      path,
      { ...asked, format: "csv" },
      `invoice-${tenant}-${period.from_inclusive?.slice(0, 10) ?? "all"}.csv`,
    );
  }

  function onMonth() {
    showDates();
    invoice.reload();
  }

  showDates();
  return [
    toolbar(
      filter("Period", "month", onMonth, { choices }),
      dates,
      filter("Time zone", "time_zone", invoice.reload, { placeholder: "UTC", list: "time-zones" }),
      h(
        "datalist",
        { id: "time-zones" },
        Intl.supportedValuesOf("timeZone").map((value) => h("option", { value })),
      ),
      actions(
        button("Download CSV", () => save().catch((failure) => warn(failure.message))),
        button("Print", () => print()),
      ),
    ),
    invoice,
  ];
}
