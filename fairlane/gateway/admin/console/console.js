// Signs in, and keeps the page up to date.

import { admin, key, totals } from "./api.js";
import { Chart } from "./chart.js";
import { find, onSubmit } from "./dom.js";
import { refreshTenants } from "./tenants.js";

const EVERY_MS = 2000;
const WINDOW = 4;  // readings, from the first to the last of which a rate is taken

const charts = {
  throughput: new Chart(find("#throughput"), ["Output", "Prompt"], 10),
  latency: new Chart(find("#latency"), ["First token", "Token gap"], 10),
  kv: new Chart(find("#kv"), ["In use"], 1),
  load: new Chart(find("#load"), ["Running", "Waiting"], 4),
};
const signIn = find("#sign-in");
let readings = [];

function plot(sums) {
  const at_s = performance.now() / 1000;
  readings = [...readings.slice(1 - WINDOW), { at_s, sums }];
  const [first] = readings;
  const rise = (name) => Math.max(0, (sums.get(name) ?? 0) - (first.sums.get(name) ?? 0));  // a restart resets counters
  const rate = (name) => rise(name) / (at_s - first.at_s);
  const meanMs = (name) => (1000 * rise(`${name}_seconds_sum`)) / rise(`${name}_seconds_count`);
  charts.throughput.add(at_s, [rate("generation_tokens_total"), rate("prompt_tokens_total")]);
  charts.latency.add(at_s, [meanMs("time_to_first_token"), meanMs("inter_token_latency")]);
  charts.kv.add(at_s, [100 * sums.get("kv_cache_usage_perc")]);
  charts.load.add(at_s, [sums.get("num_requests_running"), sums.get("num_requests_waiting")]);
}

function showState(text, bad) {
  Object.assign(find("#state"), { textContent: text, className: bad ? "badge bad" : "badge" });
}

function show(signedIn) {
  signIn.hidden = signedIn;
  for (const part of ["main", "#sign-out", "#state", "#model"]) find(part).hidden = !signedIn;
  if (!signedIn) for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}

async function refresh() {
  try {
    const [status, sums] = await Promise.all([admin("GET", "status"), totals(), refreshTenants()]);
    find("#model").textContent = `${status.model} · ${status.backend} · ${status.version}`;
    showState(status.ready ? "Ready" : "Not ready", !status.ready);
    plot(sums);
  } catch (failure) {
    showState(failure.message, true);
    if (failure.status === 401) {
      key.clear();
      find(".error", signIn).textContent = failure.message;
    }
  }
  show(Boolean(key.get()));
}

async function poll() {
  if (key.get() && !document.hidden) await refresh();
  setTimeout(poll, EVERY_MS);
}

onSubmit(signIn, async () => {
  const given = signIn.elements.key.value.trim();
  if (!/^[ -~]+$/.test(given)) throw new Error("A key has only ASCII characters");
  key.set(given);
  signIn.reset();
  await refresh();
});
find("#sign-out").onclick = () => {
  key.clear();
  location.reload();
};
for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();
show(Boolean(key.get()));
poll();
