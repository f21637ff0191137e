"""A Markdown report and its figures, as one HTML file that needs no other."""

import itertools
import re
from collections.abc import Iterable, Iterator
from html import escape

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="content-security-policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
body { max-width: 1150px; margin: 2em auto; padding: 0 1em; font: 14px/1.5 system-ui, sans-serif; color: #1b2230; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 4px 12px 4px 0; border-bottom: 1px solid #dde; text-align: left; }
h2 { margin-top: 2em; font-size: 17px; }
li.inner { margin-left: 2em; }
svg { width: 100%; height: auto; margin-bottom: 1em; }
</style>
"""


def page(title: str, markdown: str, figures: Iterable[str]) -> str:
    """Only headings, lists, tables, bold and code are rendered. A report quotes servers' errors, so HTML is escaped."""
    plots = "".join(figures)
    body = "\n".join(_blocks(markdown))
    return f"{_HEAD}<title>{escape(title)}</title>\n{body}\n{'<h2>Plots</h2>' if plots else ''}{plots}</html>\n"


def _blocks(markdown: str) -> Iterator[str]:
    for mark, group in itertools.groupby(markdown.splitlines(), _leading_mark):
        lines = [line for line in group if line.strip()]
        if mark == "|":
            header, *rows = (line for line in lines if not line.startswith("|-"))
            yield f"<table>{_row(header, 'th')}{''.join(_row(row, 'td') for row in rows)}</table>"
        elif mark == "-":
            yield f"<ul>{''.join(map(_item, lines))}</ul>"
        elif mark in ("#", "##"):
            yield from (f"<h{len(mark)}>{_inline(line[len(mark) + 1 :])}</h{len(mark)}>" for line in lines)
        else:
            yield from (f"<p>{_inline(line)}</p>" for line in lines)


def _leading_mark(line: str) -> str:
    found = re.match(r"\s*(\||(?:-|##?)(?= ))", line)
    return found[1] if found else ""


def _row(line: str, tag: str) -> str:
    return f"<tr>{''.join(f'<{tag}>{_inline(cell.strip())}</{tag}>' for cell in line.strip('| ').split('|'))}</tr>"


def _item(line: str) -> str:
    opening = '<li class="inner">' if line.startswith(" ") else "<li>"
    return f"{opening}{_inline(line.lstrip()[2:])}</li>"


def _inline(text: str) -> str:
    def tagged(found: re.Match[str]) -> str:
        return f"<code>{found[1]}</code>" if found[1] else f"<strong>{found[2]}</strong>"

    return re.sub(r"`([^`]+)`|\*\*([^*]+)\*\*", tagged, escape(text))
