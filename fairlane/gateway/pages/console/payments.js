// A tenant's credits and corrections.

import { call, get } from "../shared/api.js";
import { entryTable } from "../shared/billing.js";
import { openForm } from "../shared/dialog.js";
import { amount, text } from "../shared/inputs.js";
import { currency, difference, exact, toUnits } from "../shared/money.js";
import { region } from "../shared/region.js";
import { session } from "../shared/session.js";
import { button, card, code, column, link, moneyStat, note, stats } from "../shared/widgets.js";

const SIGNED = amount({ min: "-1000000000000" });
const NOT_ZERO = {
  ...SIGNED,
  read(typed) {
    if (toUnits(SIGNED.read(typed)) === 0n) throw new Error("Enter an amount other than zero.");
    return SIGNED.read(typed);
  },
};

// The form keeps one id for as long as it is open, and the server takes each id once.
function openPayment(kind, tenantId, form) {
  const id = `console-${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;
  function reword(failure) {
    if (failure.code === "id_reused")
      failure.message = `The ${kind} was made the first time, with the earlier amount. Close this form, and check the list.`;
    throw failure;
  }
  openForm({
    ...form,
    ifUncertain: `Send it again from this form: the ${kind} will be made only once.`,
    submit: (values) => call("POST", `admin/tenants/${tenantId}/${kind}s`, { id, ...values }).catch(reword),
  });
}

export const addCredit = ({ id, prepaid }) =>
  openPayment("credit", id, {
    title: `Add credit for ${id}`,
    action: "Add credit",
    text: !prepaid && "This tenant is invoiced. Its balance is not used until its billing is set to prepaid.",
    fields: [
      {
        name: "amount",
        label: `Amount, in ${currency.code}`,
        kind: NOT_ZERO,
        hint: "Below zero, it takes credit back",
      },
      { name: "reason", label: "Reason", kind: text, empty: "Optional", hint: "The tenant sees it" },
    ],
    done: (credit) => `Credited ${exact(credit.amount)} to ${id}. Its balance is ${exact(credit.balance)}.`,
  });

// With a request, it starts as a refund of that request.
export const correct = (tenantId, request) =>
  openPayment("correction", tenantId, {
    title: `Correct the bill of ${tenantId}`,
    action: "Make correction",
    text: "It becomes a line of the present invoice. No past invoice changes.",
    fields: [
      {
        name: "amount",
        label: `Amount, in ${currency.code}`,
        kind: NOT_ZERO,
        value: toUnits(request?.cost) ? difference("0", request.cost) : null,
        hint: "Below zero, it is a refund",
      },
      { name: "reason", label: "Reason", kind: text, hint: "It is shown on the invoice" },
      {
        name: "request_id",
        label: "Request id",
        kind: text,
        value: request?.request_id,
        empty: "Optional",
        isWide: true,
      },
    ],
    done: (correction) => `The bill of ${tenantId} is corrected by ${exact(correction.amount)}.`,
  });

export function paymentsView(id) {
  const author = column("By", (entry) => entry.created_by);
  const request = column(
    "Request",
    (entry) => entry.request_id && link(`/requests/${entry.request_id}`, code(entry.request_id)),
  );
  const load = () => Promise.all([get(`admin/tenants/${id}/credits`), get(`admin/tenants/${id}/corrections`)]);
  return region(load, ([credits, corrections]) => [
    stats(moneyStat("Balance", credits.balance), moneyStat("Reserved by open requests", credits.reserved)),
    card(
      "Credits",
      session.mayChange && button("Add credit", () => addCredit({ id, prepaid: credits.prepaid })),
      entryTable(credits.data, "There are no credits yet.", author),
      !credits.prepaid && note("This tenant is invoiced, so its balance is not used."),
    ),
    card(
      "Corrections",
      session.mayChange && button("Correct the bill", () => correct(id)),
      entryTable(corrections.data, "There are no corrections.", request, author),
    ),
  ]);
}
