// Whether a tenant is being served, and if not, why.

import { words } from "../shared/format.js";
import { limitLabel } from "../shared/limits.js";
import { toUnits } from "../shared/money.js";
import { badge } from "../shared/widgets.js";

export const refusalReason = ({ limit, code }) => (limit ? `Limit reached: ${limitLabel(limit)}` : words(code));

function standing({ deleted, suspended, refused, prepaid, low_balance, used }) {
  if (deleted) return "deleted";
  if (suspended) return "suspended";
  if (prepaid && toUnits(used.balance) <= 0n) return "no_credit";
  if (refused) return "refused";
  return prepaid && toUnits(used.balance) <= toUnits(low_balance) ? "low_balance" : "active";
}

export const standingBadge = (tenant) => badge(standing(tenant));
