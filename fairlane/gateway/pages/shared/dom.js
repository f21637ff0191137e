// Builds elements, and updates them in place. Strings always become text nodes, so no text is ever read as markup.

const SVG_TAGS = new Set(["svg", "g", "path", "rect", "title"]);

const isShown = (child) => child !== null && child !== undefined && child !== false && child !== "";
export const nodes = (...children) => children.flat(Infinity).filter(isShown);

// h("td.number", { title: "…" }, "12"). The attributes may be left out.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== null && value !== undefined && value !== false)
      element.setAttribute(name, value === true ? "" : value);
  }
  if (classes.length) element.classList.add(...classes);
  element.append(...nodes(children));
  return element;
}

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// Gives `parent` these children and touches only what differs, so that a refresh keeps the focus and the selection.
// Siblings are matched by tag and data-key. Of event handlers, only onclick is carried over.
export function update(parent, ...children) {
  const unmatched = new Map();
  for (const node of parent.childNodes) unmatched.set(identity(node), [...(unmatched.get(identity(node)) ?? []), node]);
  const wanted = nodes(children).map((child) => {
    const fresh = child instanceof Node ? child : new Text(child);
    const old = unmatched.get(identity(fresh))?.shift();
    return old ? copyOnto(old, fresh) : fresh;
  });
  for (const node of [...unmatched.values()].flat()) node.remove();
  wanted.forEach(
    (node, index) => parent.childNodes[index] === node || parent.insertBefore(node, parent.childNodes[index] ?? null),
  );
}

function copyOnto(old, fresh) {
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = fresh.onclick;
  update(old, [...fresh.childNodes]);
  return old;
}

// For when the element that had the focus is gone.
export function keepFocus(fallback = document.querySelector("main")) {
  if (document.activeElement === document.body) fallback?.focus({ preventScroll: true });
}
