// A tenant's balance, spend, limits, prices and credits.

import { get, ROOT } from "../shared/api.js";
import { entryTable, pricesInForce } from "../shared/billing.js";
import { h } from "../shared/dom.js";
import { compact } from "../shared/format.js";
import { limitsTable } from "../shared/limits.js";
import { toUnits } from "../shared/money.js";
import { region } from "../shared/region.js";
import { usageCharts } from "../shared/usage.js";
import { card, code, moneyStat, note, stat, stats } from "../shared/widgets.js";

const figures = ({ prepaid, balance, used, billing_day }) => [
  prepaid &&
    toUnits(balance) <= 0n &&
    h("p.problem", "The balance is used up, so requests are refused. Ask the operator of this service to add credit."),
  stats(
    prepaid && moneyStat("Balance", balance),
    moneyStat("Spend today", used.spend_today, "Since midnight UTC"),
    moneyStat("Spend this month", used.spend_this_month, `Months begin on day ${billing_day}, in UTC`),
    stat("Tokens this month", compact(used.tokens_this_month), `${compact(used.tokens_today)} today`),
  ),
];

const terms = (account, credits) => [
  card("Limits", null, limitsTable(account)),
  card("Prices", null, pricesInForce(account.prices, account.discount_percent)),
  account.prepaid && card("Credits", null, entryTable(credits.data, "There are no credits yet.")),
];

export const overview = () => [
  region(() => get("v1/account"), figures),
  usageCharts("v1/usage", "Spend", { withTotals: false }),
  region(
    async () => [await get("v1/account"), await get("v1/credits")],
    (found) => terms(...found),
  ),
  note("Point an OpenAI client at ", code(`${ROOT}v1`), ", with one of your keys."),
];
