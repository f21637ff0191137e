// Amounts are decimal strings with up to 24 places. They are compared and rounded as BigInts, never as floats.

import { h } from "./dom.js";
import { NONE } from "./format.js";

const PLACES = 24;
const SHOWN_DIGITS = 3; // significant ones, of an amount below 1

export const currency = { code: "", symbol: "" };

export function setCurrency(code) {
  const parts = /^[A-Z]{3}$/.test(code)
    ? new Intl.NumberFormat("en", { style: "currency", currency: code }).formatToParts(0)
    : [];
  const symbol = parts.find((part) => part.type === "currency")?.value;
  Object.assign(currency, { code, symbol: symbol && symbol !== code ? symbol : "" });
}

export function toUnits(amount) {
  const [whole, fraction = ""] = (amount ?? "0").split(".");
  return BigInt(whole + fraction.padEnd(PLACES, "0"));
}

export const difference = (a, b) => fromUnits(toUnits(a) - toUnits(b));

const magnitude = (units) => (units < 0n ? -units : units);

function fromUnits(units) {
  const digits = String(magnitude(units)).padStart(PLACES + 1, "0");
  return `${units < 0n ? "-" : ""}${digits.slice(0, -PLACES)}.${digits.slice(-PLACES)}`.replace(/\.?0*$/, "");
}

// With every digit.
export function exact(amount) {
  if (amount === null) return NONE;
  const [, sign, whole, fraction] = amount.match(/^(-?)(\d+)\.?(\d*)$/);
  const number = `${BigInt(whole).toLocaleString("en")}.${fraction.padEnd(2, "0")}`;
  return (sign && "−") + (currency.symbol ? currency.symbol + number : `${number} ${currency.code}`);
}

// To two places, or to as many as it takes for a small amount not to read as zero.
export function rounded(amount) {
  if (amount === null) return NONE;
  const units = toUnits(amount);
  const hiddenDigits = Math.min(PLACES - 2, Math.max(0, String(magnitude(units)).length - SHOWN_DIGITS));
  const step = 10n ** BigInt(hiddenDigits);
  return exact(fromUnits(((units + (units < 0n ? -step : step) / 2n) / step) * step));
}

// Rounded, with every digit in its tooltip.
export const money = (amount) =>
  h("span", { title: rounded(amount) !== exact(amount) && exact(amount) }, rounded(amount));
