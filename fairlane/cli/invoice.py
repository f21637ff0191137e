"""`fairlane invoice`."""

from collections.abc import Iterator, Sequence

import click

from fairlane.cli import values
from fairlane.cli.client import AdminClient, with_admin
from fairlane.cli.period import period_options, period_query
from fairlane.cli.terminal import echo_file, printable
from fairlane.tenancy.reports import Row

_HEADINGS = ("Model", "Tier", "Kind", "Tokens", "Price per million", "Discount", "Amount", "")
_NUMBER_COLUMNS = range(3, 7)
_TOTALS = {"total": "Total", "paid_from_balance": "Paid from balance", "due": "Amount due"}


@click.command()
@click.argument("tenant")
@click.option(
    "--month",
    metavar="YYYY-MM",
    help="Bill the month that begins on the tenant's billing day in this month. Default: the present billing month.",
)
@period_options
@click.option(
    "--format",
    "form",
    type=values.one_of(("text", "json", "csv", "html")),
    default="text",
    help="Print a table, JSON, CSV or a printable page. Default: text, the table.",
)
@with_admin
def invoice(
    admin: AdminClient,
    tenant: str,
    month: str | None,
    start: str | None,
    end: str | None,
    time_zone: str | None,
    form: str,
) -> None:
    """Print TENANT's bill for a period, by model, tier and kind of token. Set FAIRLANE_ADMIN_KEY first."""
    if month is not None and (start, end) != (None, None):
        raise click.UsageError("give either --month, or --from and --to")
    path = ("tenants", tenant, "invoice")
    query = period_query(start, end, time_zone) | {"month": month}
    if form == "text":
        click.echo("\n".join(map(printable, _as_text(admin.request("GET", *path, query=query)))))
    elif form == "json":
        admin.show("GET", *path, query=query)
    else:
        echo_file([admin.download(*path, query=query | {"format": form})])


def _as_text(bill: Row) -> Iterator[str]:
    who = f"{bill['name']} ({bill['tenant']})" if bill["name"] else bill["tenant"]
    yield f"Invoice for {who}, in {bill['currency']}"
    yield f"Period: {_period_text(bill['period'])}"
    unpriced = f", of which {bill['unpriced_requests']:,} had no price and cost nothing"
    yield f"Requests: {bill['requests']:,}{unpriced if bill['unpriced_requests'] else ''}"
    yield ""
    amounts = _points_aligned([*(line["amount"] for line in bill["lines"]), *(bill[name] for name in _TOTALS)])
    lines = [_cells(line, next(amounts)) for line in bill["lines"]]
    totals = [(label, "", "", "", "", "", next(amounts), "") for label in _TOTALS.values()]
    yield from _table([_HEADINGS], lines, totals)


def _period_text(period: Row) -> str:
    start = period["from_inclusive"] or "the start"
    end = f"up to, but not including, {period['to_exclusive']}" if period["to_exclusive"] else "until now"
    return f"from {start} {end} ({period['time_zone']})".replace(".000", "")


def _cells(line: Row, amount: str) -> Sequence[str]:
    if line["tokens"] is None:
        return ("", "", line["kind"], "", "", "", amount, line["description"] or "")
    terms = (line["unit_price"] or "no price", f"{line['discount_percent']}%")
    return (printable(line["model"]), line["tier"], line["kind"], f"{line['tokens']:,}", *terms, amount, "")


def _points_aligned(amounts: Sequence[str]) -> Iterator[str]:
    """Pads them on the right, so that their decimal points line up in a right-aligned column."""
    parts = [amount.partition(".") for amount in amounts]
    width = max(len(point + decimals) for _, point, decimals in parts)
    return (units + (point + decimals).ljust(width) for units, point, decimals in parts)


def _table(*sections: Sequence[Sequence[str]]) -> Iterator[str]:
    """With a rule between sections. The last column is free text, which the rule does not cover."""
    widths = [max(map(len, column)) for column in zip(*(row for rows in sections for row in rows), strict=True)]
    for position, rows in enumerate(filter(None, sections)):
        if position:
            yield "--".join("-" * width for width in widths[:-1])
        for row in rows:
            cells = (
                cell.rjust(widths[column]) if column in _NUMBER_COLUMNS else cell.ljust(widths[column])
                for column, cell in enumerate(row)
            )
            yield "  ".join(cells).rstrip()
