"""Line and bar charts as inline SVG. A figure is a row of panels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]

_COLOURS = ("#1f6fb4", "#e07b12", "#2a9247", "#c9302f", "#8560b5", "#82524a", "#c7569f", "#62707f")
_WIDTH = 1100
_HEIGHT = 270
_TOP = 48  # under the title and the legend
_BOTTOM = 226  # above the ticks' labels and the axis's name
_CHARACTER_WIDTH = 6.5
_MAX_DOTS = 40  # a line of more points has no dot on each


@dataclass(frozen=True)
class _Axis:
    """From zero or the lowest value, to a round number at or above the highest."""

    ticks: Sequence[float]
    start: float  # in pixels
    end: float

    @classmethod
    def over(cls, values: Sequence[float], start: float, end: float) -> "_Axis":
        low = min([0, *values])
        span = (max([0, *values]) - low) or 1
        power = 10 ** math.floor(math.log10(span / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= span / 5)
        numbers = range(math.floor(low / step), math.ceil((low + span) / step) + 1)
        return cls([number * step for number in numbers], start, end)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Lines:
    """Points that are not finite are left out."""

    x_label: str
    y_label: str
    series: Mapping[str, Sequence[Point]]
    has_legend: bool = True
    x_rules: Sequence[float] = ()  # dotted lines across the panel, at these values
    y_rules: Sequence[float] = ()

    def draw(self, left: float, right: float) -> Iterator[str]:
        series = {name: [p for p in points if all(map(math.isfinite, p))] for name, points in self.series.items()}
        everything = [point for points in series.values() for point in points]
        xs = _Axis.over([*(x for x, _ in everything), *self.x_rules], left + 70, right - 20)
        ys = _Axis.over([*(y for _, y in everything), *self.y_rules], _BOTTOM, _TOP)
        for tick in ys.ticks:
            yield f'<path d="M{xs.start} {ys.place(tick)}H{xs.end}" stroke="#e3e5ee"/>'
            yield _text(xs.start - 6, ys.place(tick) + 4, f"{tick:,g}", "end")
        for tick in xs.ticks:
            yield _text(xs.place(tick), _BOTTOM + 16, f"{tick:,g}", "middle")
        yield _text((xs.start + xs.end) / 2, _BOTTOM + 34, self.x_label, "middle")
        turned = _text(0, 0, self.y_label, "middle")
        yield f'<g transform="translate({left + 14} {(_TOP + _BOTTOM) / 2}) rotate(-90)">{turned}</g>'
        rules = [f"M{xs.place(x)} {_TOP}V{_BOTTOM}" for x in self.x_rules]
        rules += [f"M{xs.start} {ys.place(y)}H{xs.end}" for y in self.y_rules]
        yield from (f'<path d="{rule}" stroke="#62707f" stroke-dasharray="2 3"/>' for rule in rules)
        legend_x = xs.start
        for number, (name, points) in enumerate(series.items()):
            colour = _colour(number)
            placed = [(xs.place(x), ys.place(y)) for x, y in points]
            path = " ".join(f"{x},{y}" for x, y in placed)
            yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
            if len(placed) <= _MAX_DOTS:
                yield from (f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>' for x, y in placed)
            if self.has_legend:
                yield f'<rect x="{legend_x}" y="{_TOP - 19}" width="10" height="10" fill="{colour}"/>'
                yield _text(legend_x + 14, _TOP - 10, name)
                legend_x += 28 + _CHARACTER_WIDTH * len(name)


@dataclass(frozen=True)
class Bars:
    """The bars take the colours that the lines of a panel beside them do, so they can serve as its legend."""

    label: str
    values: Mapping[str, float]

    def draw(self, left: float, right: float) -> Iterator[str]:
        lengths = [value if math.isfinite(value) else 0 for value in self.values.values()]
        names_width = min(_CHARACTER_WIDTH * max(map(len, self.values), default=0), (right - left) / 2)
        xs = _Axis.over(lengths, left + names_width + 16, right - 50)
        pitch = (_BOTTOM - _TOP) / max(3, len(lengths))
        for number, ((name, value), length) in enumerate(zip(self.values.items(), lengths, strict=True)):
            y = round(_TOP + (number + 0.5) * pitch, 1)
            stroke = f'stroke="{_colour(number)}" stroke-width="{pitch / 2:.1f}"'
            yield f'<path d="M{xs.place(0)} {y}H{xs.place(length)}" {stroke}/>'
            yield _text(xs.start - 6, y + 4, name, "end")
            yield _text(xs.place(length) + 4, y + 4, f"{value:,.0f}" if value >= 1000 else f"{value:.4g}")
        yield _text((xs.start + xs.end) / 2, _BOTTOM + 34, self.label, "middle")


def figure(title: str, *panels: Lines | Bars) -> str:
    width = _WIDTH // len(panels)
    parts = [part for number, panel in enumerate(panels) for part in panel.draw(number * width, (number + 1) * width)]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}" font-size="12" fill="#1b2230">'
        f'<g font-weight="bold" font-size="14">{_text(0, 16, title)}</g>{"".join(parts)}</svg>\n'
    )


def cumulative(values: Sequence[float], points: int = 200) -> list[Point]:
    """About this many points of the values' distribution: each is a value, and the share that is no larger."""
    ordered = sorted(values)
    ranks = {*range(0, len(ordered), max(1, len(ordered) // points)), len(ordered) - 1} if ordered else ()
    return [(ordered[rank], (rank + 1) / len(ordered)) for rank in sorted(ranks)]


def _colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
