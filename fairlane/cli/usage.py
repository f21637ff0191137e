"""`fairlane usage`."""

import json

import click

from fairlane.cli.client import Admin, with_admin
from fairlane.spreadsheet import csv_lines
from fairlane.tenancy.reports import GROUPS, RECORD_COLUMNS, USAGE_COLUMNS


@click.command()
@click.argument("tenant", required=False)
@click.option("--from", "start", metavar="TIME", help="A UTC date or time, or Unix seconds.")
@click.option("--to", "end", metavar="TIME", help="Up to this, and not including it.")
@click.option("--group-by", metavar="NAMES", help=f"Comma-separated: {', '.join(GROUPS)}.")
@click.option("--records", is_flag=True, help="Every ledger record instead of sums.")
@click.option("--after", metavar="CURSOR", help="With --records: only those after this one.")
@click.option("--csv", "as_csv", is_flag=True, help="CSV instead of JSON lines.")
@with_admin
def usage(
    admin: Admin,
    tenant: str | None,
    start: str | None,
    end: str | None,
    group_by: str | None,
    records: bool,
    after: str | None,
    as_csv: bool,
) -> None:
    """Print the usage of TENANT, or of every tenant, from a running server. Set FAIRLANE_ADMIN_KEY first."""
    if (start or end or group_by) if records else after:
        raise click.UsageError("--after goes with --records; --from, --to and --group-by go without it")
    if records:
        columns, rows = [*RECORD_COLUMNS], admin.pages("ledger", tenant=tenant, after=after)
    else:
        everyone = () if tenant else json.loads(admin.text("GET", "tenants", query={"deleted": "true"}))["data"]
        query, sums = {"from": start, "to": end, "group_by": group_by}, []
        for name in [tenant] if tenant else [entry["id"] for entry in everyone]:
            reply = json.loads(admin.text("GET", "tenants", name, "usage", query=query))
            sums += [{"tenant": name} | row for row in reply.get("data", [reply])]
        columns, rows = ["tenant", *filter(None, (group_by or "").split(",")), *USAGE_COLUMNS], iter(sums)
    for line in csv_lines(columns, rows) if as_csv else (json.dumps(row) + "\n" for row in rows):
        click.echo(line, nl=False)
