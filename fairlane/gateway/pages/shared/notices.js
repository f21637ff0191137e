// What must be seen on any page: a lost connection, a new secret, and the result of a change.

import { connection } from "./api.js";
import { h, keepFocus } from "./dom.js";
import { button, primary } from "./widgets.js";

const TOAST_MS = 6000;

const offline = h(
  "p.problem",
  { role: "alert", hidden: true },
  "The server does not answer, so this page may be out of date. Trying again…",
);

export const notices = h("div.notices", offline);
export const toasts = h("div.toasts", { role: "status" });

connection.addEventListener("down", () => (offline.hidden = false));
connection.addEventListener("up", () => (offline.hidden = true));

function dismiss(element) {
  element.remove();
  keepFocus();
}

export function announce(message) {
  const toast = toasts.appendChild(h("p", message));
  setTimeout(() => toast.remove(), TOAST_MS);
}

// It stays until it is dismissed.
export function warn(message) {
  const notice = h(
    "p.problem",
    { role: "alert" },
    h("span", message),
    button("Dismiss", () => dismiss(notice)),
  );
  notices.append(notice);
}

// The server gives a secret only once, so this outlives dialogs and pages, and its title says whose it is.
export function showSecret(title, secret) {
  const text = h("code", secret);
  const copy = primary("Copy", async () => {
    getSelection().selectAllChildren(text);
    // There is no navigator.clipboard on a page served over plain HTTP from another machine.
    const isCopied =
      (await navigator.clipboard?.writeText(secret).then(
        () => true,
        () => false,
      )) || document.execCommand("copy");
    announce(isCopied ? "Copied." : "The secret is selected. Copy it with the keyboard.");
  });
  const notice = h(
    "section.secret",
    { "aria-label": title },
    h("p", h("strong", title), " Copy it now: it will not be shown again."),
    text,
    h(
      "div.actions",
      copy,
      button("Done", () => dismiss(notice)),
    ),
  );
  notices.append(notice);
  copy.focus(); // it has no effect while a dialog is open
}

addEventListener("beforeunload", (event) => notices.querySelector(".secret") && event.preventDefault());
