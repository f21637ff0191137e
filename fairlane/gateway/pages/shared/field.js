// One labelled input of a form, with its hint and its error.

import { h } from "./dom.js";
import { labelled, options } from "./widgets.js";

export class Field {
  // `kind` is from inputs.js. `empty` says what applies if the field is left empty, and may be a function of the
  // form's fields. A field with no `empty` is required.
  constructor({ name, label, kind, value = null, empty, hint = "", isWide = false }) {
    Object.assign(this, { name, label, kind, empty, hint });
    const written = value === null ? "" : (kind.write ?? String)(value);
    this.remark = h("small");
    this.element = kind.boxes ? this.#boxes(value ?? []) : this.#input(written);
    this.element.append(this.remark);
    this.element.classList.toggle("wide", isWide || Boolean(kind.boxes));
    this.control = this.element.querySelector("input, select");
    this.remark.id = `${(this.control.id ||= name)}-remark`;
    this.control.setAttribute("aria-describedby", this.remark.id);
    this.initialText = this.text;
  }

  #input(written) {
    const { accept, choices, suggestions } = this.kind;
    if (accept) return labelled(this.label, h("input", { type: "file", accept }));
    if (choices)
      return labelled(this.label, h("select", options([...(this.empty ? [["", ""]] : []), ...choices], written)));
    const list = suggestions && `${this.name}-suggestions`;
    const element = labelled(
      this.label,
      h("input", { value: written, list, autocomplete: "off", spellcheck: "false" }),
    );
    if (list)
      element.append(
        h(
          "datalist",
          { id: list },
          suggestions.map((value) => h("option", { value })),
        ),
      );
    return element;
  }

  #boxes(chosen) {
    const box = ([value, label]) =>
      h("label.box", h("input", { type: "checkbox", value, checked: chosen.includes(value) }), label);
    return h("fieldset.field", h("legend", this.label), this.kind.boxes.map(box));
  }

  get text() {
    if (!this.kind.boxes) return this.control.value.trim();
    return [...this.element.querySelectorAll(":checked")].map((box) => box.value).join(",");
  }

  // Null if it is empty.
  read() {
    if (this.text) return this.kind.accept ? this.control.files[0] : this.kind.read(this.text);
    if (this.kind.accept) throw new Error("Choose a file.");
    if (!this.empty) throw new Error(this.kind.boxes ? "Choose at least one." : "Fill this in.");
    return null;
  }

  showEmpty(fields) {
    const empty = typeof this.empty === "function" ? this.empty(fields) : this.empty;
    if (empty && this.kind.choices) this.control.options[0].text = empty;
    else if (empty) this.control.placeholder = empty;
  }

  // Under what is being typed, says how it will be read.
  showHint() {
    let echo = null;
    try {
      if (this.text && this.text !== this.initialText) echo = this.kind.echo?.(this.read());
    } catch {
      // It may be half typed. Submitting the form reports it.
    }
    this.control.removeAttribute("aria-invalid");
    this.remark.removeAttribute("role");
    this.remark.textContent = echo && echo !== this.text ? `= ${echo}` : this.hint;
  }

  showError(message) {
    this.control.setAttribute("aria-invalid", "true");
    this.remark.setAttribute("role", "alert");
    this.remark.textContent = message;
  }
}
