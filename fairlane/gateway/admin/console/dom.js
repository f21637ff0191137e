// Builds elements. Strings become text nodes, so nothing that a tenant named is ever parsed as markup.

export const find = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export const count = (number) => number.toLocaleString("en-US");

// Runs an action, and shows its failure in the form.
export async function attempt(form, action) {
  const [error, button] = [find(".error", form), find(".primary", form)];
  error.textContent = "";
  button.disabled = true;
  try {
    await action();
  } catch (failure) {
    error.textContent = failure.message;
  } finally {
    button.disabled = false;
  }
}

export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(form, action);
  });
}
