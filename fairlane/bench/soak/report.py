"""A soak's verdicts, as lines of text and as a page with its plots."""

from typing import Any

from fairlane.bench import html_page
from fairlane.bench.soak import timeline
from fairlane.bench.soak.run import Outcome


def verdicts(outcome: Outcome) -> list[tuple[str, str]]:
    checked = [("ok" if passed else "FAIL", text) for passed, text in outcome.checks]
    return checked + [("skip", text) for text in outcome.left_out]


def page(outcome: Outcome, machine: dict[str, Any]) -> str:
    panels = timeline.by_minute(outcome.observed)
    lines = [
        f"# Soak, {machine['date']}",
        f"- Server: `{outcome.facts['source']}`, {outcome.facts['version']}",
        f"- Hardware here: {machine['processor']}, {machine['cores']} cores, {machine['memory_gib']} GiB",
        "## Checks",
        *(f"- **{verdict}** {text}".replace("\n  ", "\n  - ") for verdict, text in verdicts(outcome)),
        "## By the minute",
        timeline.table(panels),
    ]
    return html_page.page("Soak", "\n".join(lines), timeline.figures(panels, outcome.observed.kills_s))
