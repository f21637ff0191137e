import math
import random
from xml.etree import ElementTree

from fairlane.bench.charts import Bars, Lines, cumulative, figure
from fairlane.bench.html_page import page


def test_any_points_are_drawn_inside_a_well_formed_figure():
    rng = random.Random(0)
    for _ in range(100):
        scale = 10 ** rng.uniform(-6, 9)
        values = [
            rng.choice([0, math.nan, math.inf, scale, scale * rng.uniform(-1, 1)]) for _ in range(rng.randrange(6))
        ]
        lines = Lines("<x>", "&y", {'"a"': list(enumerate(values))})
        svg = ElementTree.fromstring(figure("<t>", lines, Bars("b", {f"<{n}>": v for n, v in enumerate(values)})))
        dots = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in svg.iter("circle")]
        assert len(dots) == len(list(filter(math.isfinite, values)))
        assert all(0 < x < 550 and 0 < y < 270 for x, y in dots)


def test_a_distribution_is_thinned_and_keeps_its_ends():
    points = cumulative(range(10_000))
    assert len(points) == 201
    assert (points[0], points[-1]) == ((0, 0.0001), (9999, 1))
    assert cumulative([]) == []


def test_a_page_renders_the_reports_markdown_and_no_html():
    html = page("t", "# A\n- `<b>`\n  - **c**\n\n| d | e |\n|---|---|\n| - | <i> |\n\nf", [])
    assert html[html.index("<h1>") :].splitlines() == [
        "<h1>A</h1>",
        '<ul><li><code>&lt;b&gt;</code></li><li class="inner"><strong>c</strong></li></ul>',
        "<table><tr><th>d</th><th>e</th></tr><tr><td>-</td><td>&lt;i&gt;</td></tr></table>",
        "<p>f</p>",
        "</html>",
    ]
