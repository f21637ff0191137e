// The kinds of value that a form takes. `read` turns what was typed into the API's value, or throws what to tell the
// user. `write` does the reverse, and `echo` says how the value was understood.
// Numbers are typed as text: a number input drops what it cannot read, and a wheel changes it.

import { count, DAY_MS, time } from "./format.js";
import { exact, toUnits } from "./money.js";

export const UNLIMITED = "unlimited";

const SUFFIX_ZEROS = { "": 0, k: 3, m: 6, b: 9 };
const UNIT_MS = { h: DAY_MS / 24, d: DAY_MS, w: 7 * DAY_MS };

function refuse(message) {
  throw new Error(message);
}

export const text = { read: (typed) => (typed.length <= 256 ? typed : refuse("Use 256 characters at most.")) };

export const identifier = {
  read: (typed) =>
    /^[a-z0-9][\w-]{0,63}$/i.test(typed)
      ? typed
      : refuse("Use 1 to 64 letters, digits, hyphens or underscores, and begin with a letter or a digit."),
};

export const list = (item = text) => ({
  read: (typed) =>
    typed
      .split(",")
      .map((each) => each.trim())
      .filter(Boolean)
      .map(item.read),
  write: (values) => values.join(", "),
});

export const wholeNumber = (min = 0, max = 1e14) => ({
  read(typed) {
    const [, whole, fraction = "", suffix] =
      typed.match(/^(\d+|[1-9]\d{0,2}(?:[, _]\d{3})+)(?:\.(\d+))? ?([kmb]?)$/i) ?? [];
    const zeros = SUFFIX_ZEROS[suffix?.toLowerCase()];
    if (!whole || fraction.length > zeros)
      refuse(max > 1e6 ? "Enter a whole number, such as 5000, 250k or 2M." : "Enter a whole number.");
    const number = Number(whole.replace(/\D/g, "") + fraction.padEnd(zeros, "0"));
    return number >= min && number <= max ? number : refuse(`Enter a number from ${count(min)} to ${count(max)}.`);
  },
  write: count,
  echo: count,
});

// "1,500" is refused: it is one and a half to some, and fifteen hundred to others.
export const decimal = ({ min = "0", max = "1000000000000", places = 24 } = {}) => ({
  read(typed) {
    const plain = /^[+-]?[1-9]\d{0,2}((,\d{3})+\.\d+|(,\d{3}){2,})$/.test(typed) ? typed.replaceAll(",", "") : typed;
    const [, sign, whole, fraction = ""] =
      plain.match(/^\+?([-−]?)(?=\.?\d)(\d*)(?:\.(\d*))?$/) ??
      refuse("Enter a number with a point and no commas, such as 1.5 or 1500.");
    if (fraction.length > places) refuse(`Use ${places} decimal places at most.`);
    const number = `${sign && "-"}${BigInt(whole)}${fraction && "."}${fraction}`;
    const isInRange = toUnits(number) >= toUnits(min) && toUnits(number) <= toUnits(max);
    return isInRange ? number : refuse(`Enter a number from ${count(Number(min))} to ${count(Number(max))}.`);
  },
});

export const amount = (bounds) => ({ ...decimal(bounds), echo: exact });
export const fractional = (bounds) => ({ read: (typed) => Number(decimal(bounds).read(typed)) });

export const orUnlimited = (kind) => ({
  read: (typed) => (/^(unlimited|no limit)$/i.test(typed) ? UNLIMITED : kind.read(typed)),
  write: (value) => (value === UNLIMITED ? "No limit" : (kind.write ?? String)(value)),
  echo: (value) => (value === UNLIMITED ? "No limit" : kind.echo(value)),
  suggestions: ["No limit"],
});

export const futureTime = {
  read(typed) {
    const span = typed.match(/^(\d{1,4}) ?(h|hours?|d|days?|w|weeks?)$/i);
    const [, day, clock = "00:00"] = typed.match(/^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d))?(?: ?UTC)?$/i) ?? [];
    const atMs = span ? Date.now() + span[1] * UNIT_MS[span[2][0].toLowerCase()] : Date.parse(`${day}T${clock}Z`);
    if (!span && !new Date(atMs).toJSON()?.startsWith(day))
      refuse("Enter a span such as 30 days, or a UTC date such as 2030-01-31.");
    return atMs > Date.now() ? Math.floor(atMs / 1000) : refuse("Enter a time in the future.");
  },
  write: time,
  echo: time,
  suggestions: ["7 days", "30 days", "90 days", "365 days"],
};

// `choices` are pairs of a value and its label.
export const oneOf = (choices) => ({
  choices: choices.map(([value, label]) => [String(value), label]),
  read: (typed) => choices.find(([value]) => String(value) === typed)[0],
  show: (chosen) => choices.find(([value]) => value === chosen)?.[1],
});

// `accept` is the ending of the names that the browser offers first.
export const file = (accept) => ({ accept });

export const someOf = (choices) => ({
  boxes: choices,
  read: (typed) => typed.split(","),
  write: (values) => values.join(","),
});
