// A form in a dialog. Each is made anew when it opens, so a late reply can never land in another.

import { Failure } from "./api.js";
import { h, keepFocus, nodes } from "./dom.js";
import { Field } from "./field.js";
import { announce, warn } from "./notices.js";
import { refreshAll } from "./region.js";
import { button } from "./widgets.js";

const MAY_BE_DONE = "The change may have been made all the same.";

// `fields` are Fields' descriptions, with headings between them as strings.
// `submit(values, changes)` gets every value, and those that were changed. A name such as a.b is nested in both.
// `then(result, wasOpen)` runs once the dialog has closed. `ifUncertain` is the advice for when no reply comes.
export function openForm({
  title,
  text,
  fields: described = [],
  action = "Save",
  isDanger,
  submit,
  done,
  then,
  ifUncertain = MAY_BE_DONE,
}) {
  const parts = nodes(described).map((each) => (typeof each === "string" ? h("h3.wide", each) : new Field(each)));
  const fields = parts.filter((part) => part instanceof Field);
  const byName = Object.fromEntries(fields.map((field) => [field.name, field]));
  // A request whose reply was lost may have changed these fields, so they are sent again even if they are put back.
  const sent = new Set();
  const problem = h("p.problem", { role: "alert", hidden: true });
  const cancel = button("Cancel", () => dialog.close());
  const confirm = h("button", { class: isDanger ? "danger solid" : "primary" }, action);
  const form = h(
    "form",
    { onsubmit, oninput },
    h("h2", title),
    h(
      "div.body",
      text && h("p", text),
      fields.length > 0 &&
        h(
          "div.fields",
          parts.map((part) => part.element ?? part),
        ),
    ),
    h("footer", problem, h("div.actions", cancel, confirm)),
  );
  const dialog = h("dialog", { "aria-label": title, onclose }, form);

  function oninput(event) {
    for (const field of fields) {
      field.showEmpty(byName);
      if (!event || field.element.contains(event.target)) field.showHint();
    }
  }

  function onclose() {
    dialog.remove();
    keepFocus();
  }

  // Null if any field is wrong.
  function read() {
    const values = {};
    const changes = {};
    const wrong = [];
    for (const field of fields) {
      const isChanged = field.text !== field.initialText || sent.has(field);
      try {
        setNested(values, field.name, field.read());
        if (isChanged) setNested(changes, field.name, field.read());
      } catch (error) {
        if (!isChanged && field.text) continue; // a stored value, such as an expiry that has passed, may stay as it is
        field.showError(error.message);
        wrong.push(field);
      }
    }
    wrong[0]?.control.focus();
    return wrong.length ? null : [values, changes];
  }

  function showFailure(failure) {
    const message = failure.isUncertain ? `${failure.message} ${ifUncertain}` : failure.message;
    if (failure.isUncertain) for (const field of fields) if (field.text !== field.initialText) sent.add(field);
    const field = byName[failure.param];
    if (!dialog.open) return warn(`${title}: ${message}`);
    if (!field) return Object.assign(problem, { hidden: false, textContent: message });
    field.showError(failure.naming(field.label));
    field.control.focus();
  }

  async function onsubmit(event) {
    event.preventDefault();
    const given = !confirm.hasAttribute("aria-disabled") && read();
    if (!given) return;
    problem.hidden = true;
    confirm.setAttribute("aria-disabled", "true");
    cancel.textContent = "Close"; // the request cannot be called back
    try {
      const result = await submit(...given);
      const wasOpen = dialog.open;
      dialog.close();
      if (done) announce(typeof done === "function" ? done(result) : done);
      then?.(result, wasOpen);
    } catch (failure) {
      if (!(failure instanceof Failure)) throw failure;
      showFailure(failure);
    } finally {
      confirm.removeAttribute("aria-disabled");
      refreshAll();
    }
  }

  oninput();
  (fields[0]?.control ?? cancel).autofocus = true; // a form that scrolls would otherwise take the focus itself
  document.body.append(dialog);
  dialog.showModal();
}

function setNested(target, name, value) {
  const [outer, inner] = name.split(".");
  target[outer] = inner ? { ...target[outer], [inner]: value } : value;
}
