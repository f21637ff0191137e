// Line charts of the last ten minutes of the replica that answers.

import { get } from "../shared/api.js";
import { lineChart } from "../shared/charts.js";
import { h } from "../shared/dom.js";
import { time } from "../shared/format.js";
import { region } from "../shared/region.js";
import { note } from "../shared/widgets.js";

const LIVE_REFRESH_MS = 2000;
const WINDOW_S = 600;
const GAP_S = 5; // the server takes a sample every two seconds

// Each chart is its title, its lines as `lineChart` takes them, and the least top of its axis.
export function liveCharts(charts) {
  function render({ data, now, replica }, isStale) {
    const samples = data.filter((sample) => sample.at >= now - WINDOW_S);
    const present = !isStale && now - samples.at(-1)?.at <= GAP_S ? samples.at(-1) : null;
    const ends = [now - WINDOW_S, now].map((at) => time(at).slice(11));
    const span = { samples, present, fromS: now - WINDOW_S, toS: now, gapS: GAP_S, ends };
    return [
      h(
        "div.pair.live",
        charts.map(([title, lines, least]) => lineChart(title, lines, { ...span, least })),
      ),
      note(`These charts are of the replica ${replica}.`),
    ];
  }
  return region(() => get("admin/history"), render, LIVE_REFRESH_MS);
}
