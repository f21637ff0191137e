// A tenant's keys: list, issue and revoke.

import { admin } from "./api.js";
import { attempt, element, find, onSubmit } from "./dom.js";

const dialog = find("#keys-dialog");
const form = find("form", dialog);
let route = "";

const day = (seconds) => (seconds ? new Date(1000 * seconds).toISOString().slice(0, 10) : "Never");

function showSecret(secret) {
  find("#secret").hidden = !secret;
  find("#secret code").textContent = secret;
}

async function revoke(key) {
  if (!confirm(`Revoke ${key.name || key.id}? It stops working at once.`)) return;
  await admin("DELETE", `${route}/${key.id}`);
  showSecret("");
  await refresh();
}

async function refresh() {
  const rows = (await admin("GET", route)).data.map((key) => {
    const button = element("button", { onclick: () => attempt(form, () => revoke(key)) }, "Revoke");
    const cells = [key.name || "–", element("code", {}, key.id), day(key.created_at), day(key.expires_at), button];
    return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
  });
  find("tbody", dialog).replaceChildren(...rows);
}

export function openKeys(tenant) {
  route = `tenants/${tenant}/keys`;
  find("h2", dialog).textContent = `Keys of ${tenant}`;
  find("tbody", dialog).replaceChildren();
  form.reset();
  dialog.showModal();
  attempt(form, refresh);
}

onSubmit(form, async () => {
  const { label, days } = form.elements;
  const expires_at = days.value ? Math.round(Date.now() / 1000) + 86400 * days.valueAsNumber : null;
  showSecret((await admin("POST", route, { name: label.value || null, expires_at })).key);
  form.reset();
  await refresh();
});
dialog.onclose = () => showSecret("");
