// A region is a part of a page that loads its own data and keeps it fresh. A late reply lands in no other.

import { h, keepFocus, update } from "./dom.js";
import { time, words } from "./format.js";
import { session } from "./session.js";
import { button } from "./widgets.js";

const TICK_MS = 500;

const regions = () => [...document.querySelectorAll(".region")];

// `render(data, isStale)` gives what `load()` found, and has no inputs or other regions in it.
// `everyMs` may be a function that gives it.
export function region(load, render, everyMs = session.refreshMs) {
  const element = h("div.region", { tabindex: -1 }, h("p.empty", "Loading…"));
  let shown = null;
  let latestTurn = 0;
  let dueAt = Infinity;

  function draw(failure) {
    const hadFocus = element.contains(document.activeElement);
    const age = shown && ` This is how things stood at ${time(shown.at, { seconds: true })}.`;
    const problem =
      failure &&
      h(
        "p.problem",
        { role: "alert", "data-key": "problem" },
        h("span", failure.param ? failure.naming(words(failure.param)) : failure.message, age),
        failure.isUncertain && button("Try again", element.refresh),
      );
    update(element, problem, shown && render(shown.data, Boolean(failure)));
    if (hadFocus) keepFocus(element);
  }

  element.refresh = async () => {
    const turn = ++latestTurn;
    dueAt = Infinity;
    const [data, failure] = await load().then(
      (found) => [found],
      (error) => [null, error],
    );
    if (turn !== latestTurn) return;
    dueAt = performance.now() + (typeof everyMs === "function" ? everyMs() : everyMs);
    element.removeAttribute("aria-busy");
    if (!failure) shown = { data, at: Date.now() / 1000 };
    else if (!failure.isUncertain && failure.status !== 429) shown = null;
    draw(failure);
  };
  // For a new question, to which the old data is no answer.
  element.reload = () => {
    shown = null;
    element.setAttribute("aria-busy", "true");
    return element.refresh();
  };
  element.refreshIfDue = () => performance.now() >= dueAt && element.refresh();
  element.reload();
  return element;
}

// A region with Previous and Next. `load(after)` gives one of the API's pages.
export function pagedRegion(load, render) {
  let cursors = [];
  const turnTo = (others) => {
    if (element.hasAttribute("aria-busy")) return;
    cursors = others;
    element.reload();
  };
  const step = (label, isPossible, others) =>
    button(label, () => isPossible && turnTo(others), { "aria-disabled": String(!isPossible) });
  const pager = (page) =>
    h(
      "nav.pager",
      { "aria-label": "Pages" },
      step("Previous", cursors.length > 0, cursors.slice(0, -1)),
      h("span.quiet", `Page ${cursors.length + 1}`),
      step("Next", page.has_more, [...cursors, page.next ?? page.last_id]),
    );
  const element = region(
    () => load(cursors.at(-1)),
    (page) => [render(page.data), (page.has_more || cursors.length > 0) && pager(page)],
  );
  element.restart = () => {
    cursors = [];
    element.reload();
  };
  return element;
}

export const refreshAll = () => Promise.all(regions().map((each) => each.refresh()));

setInterval(() => document.hidden || regions().forEach((each) => each.refreshIfDue()), TICK_MS);
document.addEventListener("visibilitychange", () => document.hidden || refreshAll());
