"""The options that choose a report's period. The server reads the dates."""

import click

from fairlane.cli.fields import together

_FORMS = "a date or time such as 2026-11, 2026-11-01 or 2026-11-01T12:00+01:00, or Unix time in seconds"

period_options = together(
    click.option("--from", "start", metavar="TIME", help=f"Count requests that finished at or after this: {_FORMS}."),
    click.option(
        "--to", "end", metavar="TIME", help=f"Count requests that finished before this, which is left out: {_FORMS}."
    ),
    click.option(
        "--time-zone",
        metavar="ZONE",
        help="Time zone of the dates that are given and printed, such as Asia/Tokyo or +09:00. Default: UTC.",
    ),
)


def period_query(start: str | None, end: str | None, time_zone: str | None) -> dict[str, str | None]:
    return {"from": start, "to": end, "time_zone": time_zone}
