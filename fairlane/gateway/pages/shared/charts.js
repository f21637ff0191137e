// Bar charts, histograms and line charts. They are drawn in a square of SIZE units that is stretched to fit, and labelled in HTML.

import { h } from "./dom.js";
import { compact, NONE, plural } from "./format.js";

const SIZE = 100;
const MIN_BUCKETS = 6; // that a histogram shows

// The least round number that is no lower, and whose half is round too.
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return Number((power * [1, 2, 4, 6, 8, 10].find((factor) => factor * power >= value)).toPrecision(1));
}

function figure({ title, summary, top, tick = compact, ends, shapes }) {
  const svg = h(
    "svg",
    {
      viewBox: `0 0 ${SIZE} ${SIZE}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${title}, ${ends.join(" to ")}`,
    },
    h("path.grid", { d: [0, SIZE / 2, SIZE].map((y) => `M0 ${y}H${SIZE}`).join("") }),
    shapes,
  );
  return h(
    "figure.card",
    { "aria-label": title },
    h("figcaption", h("h3", title), summary),
    h(
      "div.plot",
      h(
        "div.y-axis",
        [top, top / 2, 0].map((value) => h("span", tick(value))),
      ),
      svg,
      h(
        "div.x-axis",
        ends.map((end) => h("span", end)),
      ),
    ),
  );
}

// Each bar is { label, value, text }.
export function barChart(title, bars, { tick, series = 0, summary, ends } = {}) {
  const top = roundUp(Math.max(0, ...bars.map((bar) => bar.value)) || 2);
  const width = SIZE / bars.length;
  const shapes = bars.map(({ label, value, text }, index) => {
    const height = value > 0 ? Math.max(1, (SIZE * value) / top) : 0;
    return h(
      `g.bar.series-${series}`,
      h("title", `${label}: ${text}`),
      h("rect.slot", { x: index * width, width, height: SIZE }),
      h("rect", { x: (index + 0.15) * width, y: SIZE - height, width: 0.7 * width, height }),
    );
  });
  return figure({ title, summary, top, tick, ends: ends ?? [bars[0].label, `${bars.at(-1).label} UTC`], shapes });
}

// `bounds` has the highest value of each bucket but the last. `noun` is what is counted, and `show` puts a bound in words.
export function histogram(title, { bounds, counts }, noun, show, remark) {
  const label = (index) => (index < bounds.length ? `≤ ${show(bounds[index])}` : `> ${show(bounds.at(-1))}`);
  const total = counts.reduce((sum, each) => sum + each);
  function quantile(share) {
    let seen = 0;
    return total ? label(counts.findIndex((each) => (seen += each) >= share * total)) : NONE;
  }
  const summary = h(
    "div.quantiles",
    h("span", "Median ", h("strong", quantile(0.5))),
    h("span", "p99 ", h("strong", quantile(0.99))),
    remark && h("span.quiet", remark),
  );
  const bars = counts.map((value, index) => ({ label: label(index), value, text: plural(value, noun) }));
  const first = Math.max(0, Math.min(counts.findIndex(Boolean), counts.length - MIN_BUCKETS));
  const last = Math.max(counts.findLastIndex(Boolean), first + MIN_BUCKETS - 1);
  return barChart(title, bars.slice(first, last + 1), { summary, ends: [first, last].map(label) });
}

// `lines` are pairs of a label and a sample's field. A line breaks at a null, and between samples over `gapS` apart.
// `present` is the sample to show as the value now, if there is one.
export function lineChart(title, lines, { samples, present, fromS, toS, gapS, ends, least }) {
  const top = roundUp(Math.max(least, ...lines.flatMap(([, name]) => samples.map((sample) => sample[name] ?? 0))));
  const trace = (name) =>
    samples
      .map((sample, index) => {
        if (sample[name] === null) return "";
        const before = samples[index - 1];
        const point = [(sample.at - fromS) / (toS - fromS), 1 - sample[name] / top]
          .map((share) => (SIZE * share).toFixed(2))
          .join(" ");
        return before && before[name] !== null && sample.at - before.at <= gapS ? `L${point}` : `M${point}h0`;
      })
      .join("");
  const shapes = lines.map(([, name], index) => h(`path.line.series-${index}`, { d: trace(name) }));
  const value = (name) => ((present?.[name] ?? null) === null ? NONE : compact(present[name]));
  const summary = h(
    "div.legend",
    lines.map(([label, name], index) => h(`span.series-${index}`, `${label} `, h("strong", value(name)))),
  );
  return figure({ title, summary, top, ends, shapes });
}
