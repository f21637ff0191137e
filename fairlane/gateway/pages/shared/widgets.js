// The pieces that pages are made of.

import { h, nodes } from "./dom.js";
import { NONE, words } from "./format.js";
import { exact, money, rounded } from "./money.js";
import { parameter, setParameter } from "./session.js";

const TONES = {
  good: ["active", "completed", "delivered", "ready"],
  warning: [
    "replaced",
    "pending",
    "cancelling",
    "interrupted",
    "deadline_exceeded",
    "low_balance",
    "loading",
    "draining",
  ],
  bad: ["expired", "revoked", "failed", "suspended", "refused", "no_credit", "not_ready", "not_loaded", "unavailable"],
};

export const button = (label, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, label);
export const primary = (label, onclick) => button(label, onclick, { class: "primary" });
export const danger = (label, onclick) => button(label, onclick, { class: "danger" });
export const link = (path, ...text) => h("a", { href: `#${path}` }, text);
export const code = (text) => h("code", text);
export const note = (...text) => h("p.note", text);
export const twoLines = (first, second) => [h("div", first), second && h("div.quiet", second)];
export const actions = (...buttons) => nodes(buttons).length > 0 && h("div.actions", buttons);

export const badge = (status) =>
  h("span", { class: `badge ${Object.keys(TONES).find((tone) => TONES[tone].includes(status)) ?? ""}` }, words(status));

export const heading = (title, ...buttons) => h("header.heading", h("h1", title), actions(buttons));
export const card = (title, buttons, ...content) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), actions(buttons)), content);
export const panel = (...content) => h("div.card", content);

export const stats = (...tiles) => h("div.stats", tiles);
export const stat = (label, value, remark) =>
  h(
    "div.stat",
    { role: "group", "aria-label": label },
    h("div.quiet", label),
    h("strong", value),
    remark && h("div.quiet", remark),
  );
export const moneyStat = (label, amount, remark) =>
  stat(label, money(amount), remark ?? (rounded(amount) !== exact(amount) && `Exactly ${exact(amount)}`));

// The share of a limit turns red near its end.
export const gauge = (label, share, { isLimit = true } = {}) =>
  h("progress", { value: share, "aria-label": label, class: isLimit && share >= 0.9 && "bad" });

// Pairs of a label and a value. A pair with no value is left out.
export const facts = (pairs) =>
  h(
    "dl.facts",
    pairs
      .filter(([, value]) => nodes(value).length)
      .map(([label, value]) => h("div", { "data-key": label }, h("dt", label), h("dd", value))),
  );

export const column = (title, cell, kind) => ({ title, cell, kind });
export const numberColumn = (title, cell) => column(title, cell, "number");
export const actionColumn = (cell) => column("Actions", (row) => actions(cell(row)), "buttons");

// On a narrow screen each row becomes a card, whose values are labelled from data-label.
export function table(givenColumns, rows, { empty, key = (row) => row.id } = {}) {
  if (!rows.length) return h("p.empty", empty);
  const columns = nodes(givenColumns);
  const cell =
    (row) =>
    ({ title, cell: content, kind }) =>
      h("td", { class: kind, "data-label": title }, h("div", content(row) ?? NONE));
  return h(
    "div.scroller",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          columns.map(({ title, kind }) => h("th", { scope: "col", class: kind }, h("span", title))),
        ),
      ),
      h(
        "tbody",
        rows.map((row) => h("tr", { "data-key": key(row) }, columns.map(cell(row)))),
      ),
    ),
  );
}

// `choices` are pairs of a value and its label.
export const options = (choices, chosen) =>
  choices.map(([value, label]) => h("option", { value, selected: value === chosen }, label));

let controls = 0;

export function labelled(label, control) {
  control.id = `control-${++controls}`;
  return h("div.field", h("label", { for: control.id }, label), control);
}

// A control whose value is one of the address's parameters. With `choices` it is a list, and otherwise a text box.
export function filter(label, name, onChange, { choices, event = "onchange", ...attributes } = {}) {
  const control = choices
    ? h("select", options(choices, parameter(name)))
    : h("input", { value: parameter(name), autocomplete: "off", ...attributes });
  control[event] = () => {
    if (!control.isConnected) return; // leaving a page blurs its text box, and the address is another page's by then
    setParameter(name, control.value.trim());
    onChange();
  };
  return labelled(label, control);
}

export const toolbar = (...content) => h("div.toolbar", content);
