"""A comparison's report as text for a terminal."""

import operator
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile, zip_longest
from typing import Final

from fairlane.compare.report import Agreement, Change, Configuration, LengthClass, Report, Speed
from fairlane.engine.machine import format_size

_MAX_SHOWN: Final = 10  # changes, and failures
_CHARS_BEFORE: Final = 40  # shown of what two answers have in common
_MAX_LINES: Final = 5  # of an answer
_NONE: Final = "-"

_SETUP_ROWS: Final[dict[str, Callable[[Configuration], str]]] = {
    "Model": lambda each: printable(each.model),
    "Weights": lambda each: f"{format_size(each.weight_bytes)} in {each.weights}",
    "KV per token": lambda each: f"{each.kv_bytes_per_token:,.0f} bytes in {each.kv_cache_dtype}",
    "KV capacity": lambda each: f"{each.kv_capacity_tokens:,} tokens",
    "Peak memory": lambda each: (
        format_size(each.peak_host_bytes)
        + (f", and {format_size(each.peak_gpu_bytes)} of the GPU's" if each.peak_gpu_bytes else "")
    ),
    "Output tokens/s": lambda each: f"{each.output_tokens_per_s:,.1f}",
    "Failed requests": lambda each: f"{each.failed_requests:,}",
}


def render(report: Report, width: int) -> str:
    setup = [[name, cell(report.base), cell(report.candidate)] for name, cell in _SETUP_ROWS.items()]
    classes = report.by_prompt_length
    quality = [*([_lengths(each), *_quality(each)] for each in classes), ["All", *_quality(report)]]
    speeds = [
        [_lengths(each), *map(" -> ".join, zip(_speed(each.base), _speed(each.candidate), strict=True))]
        for each in classes
    ]
    sections = [
        *([_changes(report.changes, width)] if report.changes else []),
        *([_failures(report)] if report.failures else []),
        _table(["", "Base", "Candidate"], setup),
        _table(["Prompt tokens", "First token, ms", "A request's tokens/s", "A request's KV, MiB"], speeds),
        _table(["Prompt tokens", "Requests", "Changed", "Tokens", "Top-1 agreement", "KL mean", "KL p99"], quality),
    ]
    if report.top1_agreement is None:
        sections.append("The two have different tokenizers, so only their answers can be compared.")
    return "\n\n".join(sections)


def printable(text: str) -> str:
    """With escapes for what a terminal would obey, or not show."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _lengths(each: LengthClass) -> str:
    low, high = each.min_prompt_tokens, each.max_prompt_tokens
    return f"{low:,} to {high:,}" if high else f"{low:,} or more"


def _quality(each: Agreement) -> list[str]:
    counts = (f"{count:,}" for count in (each.requests, each.changed_answers, each.tokens))
    return [*counts, _number(each.top1_agreement, ".2%"), _number(each.kl_mean, ".3g"), _number(each.kl_p99, ".3g")]


def _speed(speed: Speed) -> list[str]:
    first_token_ms, kv_mib = (
        speed.first_token_s and 1000 * speed.first_token_s,
        speed.kv_bytes and speed.kv_bytes / 2**20,
    )
    return [_number(first_token_ms, ",.0f"), _number(speed.tokens_per_s, ",.1f"), _number(kv_mib, ",.1f")]


def _number(number: float | None, form: str) -> str:
    return _NONE if number is None else format(number, form)


def _table(header: list[str], rows: Sequence[list[str]]) -> str:
    widths = [max(map(_width, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("   ".join(map(_padded, row, widths)).rstrip() for row in (header, *rows))


def _changes(changes: Sequence[Change], width: int) -> str:
    half = max(20, (width - 3) // 2)
    lines = [f"Changed answers{_share_shown(len(changes))}", f"{_padded('Base', half)} | Candidate"]
    for change in changes[:_MAX_SHOWN]:
        shared_chars = len(list(takewhile(bool, map(operator.eq, change.base, change.candidate))))
        start = max(0, shared_chars - _CHARS_BEFORE)
        left, right = (_wrapped("..." * (start > 0) + text[start:], half) for text in (change.base, change.candidate))
        divergence = "" if change.kl_mean is None else f", KL {change.kl_mean:.3g}"
        lines += ["", f"Line {change.line}, {printable(change.custom_id)}{divergence}"]
        lines += [f"{_padded(a, half)} | {b}".rstrip() for a, b in zip_longest(left, right, fillvalue="")]
    return "\n".join(lines)


def _failures(report: Report) -> str:
    lines = [f"Failed requests{_share_shown(len(report.failures))}"]
    for each in report.failures[:_MAX_SHOWN]:
        where = "both" if each.base and each.candidate else "the base" if each.base else "the candidate"
        lines.append(f"Line {each.line}, in {where}: {printable(each.candidate or each.base or '')}")
    return "\n".join(lines)


def _share_shown(count: int) -> str:
    return f": {_MAX_SHOWN} of {count:,}; --json has them all" if count > _MAX_SHOWN else ""


def _wrapped(text: str, width: int) -> Iterator[str]:
    text = printable(text[: width * _MAX_LINES + 1])
    for lines_left in reversed(range(_MAX_LINES)):
        room = width if lines_left else width - 3
        end = max(end for end in range(min(len(text), 2 * room) + 1) if _width(text[:end]) <= room)
        if end < len(text) and (space := text.rfind(" ", end // 2, end)) > 0:
            end = space + 1
        line, text = text[:end], text[end:]
        yield line + ("..." if text and not lines_left else "")
        if not text:
            return


def _width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(char) else 2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text
    )


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _width(text))
