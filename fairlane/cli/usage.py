"""`fairlane usage`."""

from collections.abc import Iterable, Iterator

import click

from fairlane.cli import values
from fairlane.cli.client import AdminClient, Query, with_admin
from fairlane.cli.period import period_options, period_query
from fairlane.cli.terminal import echo_file, echo_json_lines
from fairlane.spreadsheet import csv_lines
from fairlane.tenancy.reports import GROUPS, RECORD_COLUMNS, SERVER_GROUPS, Row, usage_columns

_PERIOD_COLUMNS = ("from_inclusive", "to_exclusive")


@click.command()
@click.argument("tenant", required=False)
@period_options
@click.option(
    "--group-by",
    type=values.list_of(values.one_of(GROUPS)).or_word("", []),
    metavar="NAMES",
    help=f"Break the totals down by these, comma-separated: {', '.join(GROUPS)}.",
)
@click.option(
    "--all",
    "summed",
    is_flag=True,
    help=f"Print the sum over all tenants. It takes whole UTC days, and groups only by {', '.join(SERVER_GROUPS)}.",
)
@click.option("--records", is_flag=True, help="Print one ledger record for each request instead of totals.")
@click.option(
    "--after", metavar="CURSOR", help="With --records, print only the records after the one with this cursor."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV instead of JSON lines.")
@with_admin
def usage(
    admin: AdminClient,
    tenant: str | None,
    start: str | None,
    end: str | None,
    time_zone: str | None,
    group_by: list[str] | None,
    summed: bool,
    records: bool,
    after: str | None,
    as_csv: bool,
) -> None:
    """Print the usage of TENANT, or of each tenant, from a running server. Set FAIRLANE_ADMIN_KEY first.

    Every row has its period, as from_inclusive and to_exclusive. One that is empty or null has no bound.
    """
    if records and (group_by or summed):
        raise click.UsageError("--group-by and --all cannot be used with --records")
    if after and not records:
        raise click.UsageError("--after needs --records")
    if summed and tenant:
        raise click.UsageError("give either TENANT or --all")
    if summed and (time_zone or "UTC").upper() != "UTC":
        raise click.UsageError("--time-zone cannot be used with --all, as the sum over all tenants is kept by UTC day")
    groups = group_by or []
    period = period_query(start, end, time_zone)
    grouped = period | {"group_by": ",".join(groups) or None}
    rows: Iterable[Row]
    if records:
        columns = list(RECORD_COLUMNS)
        rows = _records(admin, period | {"tenant": tenant, "after": after})
    elif summed:
        columns = usage_columns(groups)
        rows = _rows(admin.request("GET", "usage", query=grouped | {"time_zone": None}))
    else:
        columns = ["tenant", *usage_columns(groups), *(["key_name"] if "key" in groups else [])]
        rows = _totals(admin, tenant, grouped)
    if as_csv:
        echo_file(csv_lines([*columns, *_PERIOD_COLUMNS], rows))
    else:
        echo_json_lines(rows)


def _records(admin: AdminClient, query: Query) -> Iterator[Row]:
    return (row | page["period"] for page in admin.pages("ledger", query) for row in page["data"])


def _totals(admin: AdminClient, tenant: str | None, query: Query) -> list[Row]:
    """All are read before any is printed, so that a failure leaves no bill that looks complete."""
    if tenant:
        tenants = [tenant]
    else:
        tenants = [entry["id"] for entry in admin.request("GET", "tenants", query={"deleted": True})["data"]]
    return [
        {"tenant": name} | row
        for name in tenants
        for row in _rows(admin.request("GET", "tenants", name, "usage", query=query))
    ]


def _rows(report: Row) -> list[Row]:
    """Its groups, or its total if it has no groups."""
    shared = {"currency": report.pop("currency")} | report.pop("period")
    return [row | shared for row in report.get("data", [report])]
