// Signs in, and shows the page that the address names beside the navigation.

import { connection, savedKey } from "./api.js";
import { h, nodes } from "./dom.js";
import { notices, toasts } from "./notices.js";
import { route, session } from "./session.js";
import { button, heading, labelled, link, note } from "./widgets.js";

const logo = () =>
  h(
    "svg.logo",
    { viewBox: "0 0 24 24", "aria-hidden": "true" },
    h("rect", { width: 24, height: 24, rx: 6 }),
    h("path", { d: "M7 7h11M7 12h8M7 17h4" }),
  );
const brand = (app) => h("div.brand", logo(), h("strong", "Fairlane"), h("span.quiet", app.name));

// `app.identify(key)` checks a key, and gives the fields of `session`.
// Each of `app.pages()` is [path, label, page] or false. `page` takes the rest of the address's path, part by part.
export function start(app) {
  connection.addEventListener("rejected", () => {
    savedKey.clear();
    showSignIn(app, "The key no longer works. It may have expired or been revoked.");
  });
  if (!savedKey.get()) return showSignIn(app);
  document.body.replaceChildren(h("p.empty", "Signing in…"));
  signIn(app, savedKey.get()).catch((failure) => savedKey.get() && showSignIn(app, failure.message, savedKey.get()));
}

async function signIn(app, key) {
  Object.assign(session, await app.identify(key));
  savedKey.set(key);
  showApp(app);
}

function showSignIn(app, message = "", key = "") {
  const input = h("input", { type: "password", autocomplete: "off", required: true });
  const problem = h("p.problem", { role: "alert", hidden: !message }, message);
  const fail = (textContent) => Object.assign(problem, { hidden: false, textContent });
  function onsubmit(event) {
    event.preventDefault();
    const given = input.value.trim().replace(/^Bearer +/i, "");
    if (!/^[ -~]+$/.test(given)) return fail(app.wrongKey);
    problem.hidden = true;
    signIn(app, given).catch((failure) =>
      fail(failure.status === 401 && !failure.message.includes("expired") ? app.wrongKey : failure.message),
    );
  }
  onhashchange = null;
  input.value = key;
  document.title = `Sign in · Fairlane ${app.name}`;
  const form = h(
    "form.card",
    { onsubmit },
    brand(app),
    h("h1", "Sign in"),
    labelled(app.keyLabel, input),
    problem,
    h("button.primary", "Sign in"),
    note(app.keyHint),
  );
  document.body.replaceChildren(h("main.sign-in", notices, form), toasts);
  input.focus();
}

function signOut() {
  savedKey.clear();
  for (const notice of notices.querySelectorAll("section")) notice.remove();
  history.replaceState(null, "", location.pathname);
  location.reload();
}

function showApp(app) {
  const pages = app
    .pages()
    .filter(Boolean)
    .map(([path, label, page]) => ({ path, link: link(`/${path}`, label), page }));
  const main = h("main", { tabindex: -1 });
  const sidebar = h(
    "header.sidebar",
    brand(app),
    h(
      "nav",
      { "aria-label": "Main" },
      pages.map((each) => each.link),
    ),
    h("div.account", h("div", h("div", session.title), h("div.quiet", session.subtitle)), button("Sign out", signOut)),
  );
  const skip = button("Skip to the content", () => main.focus(), { class: "skip" });
  document.body.replaceChildren(skip, h("div.app", sidebar, h("div.content", notices, main)), toasts);

  onhashchange = () => {
    const [path, ...rest] = route().pathname.slice(1).split("/");
    const current = pages.find((each) => each.path === path);
    const wasOnTab = document.activeElement.closest(".tabs");
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
    for (const each of pages) each.link.ariaCurrent = each === current ? "page" : null;
    main.replaceChildren(...nodes(current ? current.page(...rest) : heading("There is no such page")));
    document.title = [rest[0], current?.link.textContent, `Fairlane ${app.name}`].filter(Boolean).join(" · ");
    ((wasOnTab && main.querySelector(".tabs [aria-current]")) || main).focus({ preventScroll: true });
    scrollTo(0, 0);
  };
  onhashchange();
}
