"""What the ledger and the meter say of a tenant, in the same form for the tenant and for an admin."""

import time
from importlib import resources

import jinja2
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from fairlane.gateway.account.period_query import PERIOD_PARAMETERS, Period, query_month, query_period
from fairlane.gateway.account.tables import csv_response, encoded, page_of, paging, wants_csv, wants_newest_first
from fairlane.gateway.errors import GatewayError, invalid, one_of
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import query_choice
from fairlane.gateway.inference.client_ids import retry_ids
from fairlane.gateway.pipeline.offers import Offers
from fairlane.money import format_money
from fairlane.prices import TOKEN_KINDS, find_price
from fairlane.tenancy import invoices, reports
from fairlane.tenancy.billing_months import invoiced_month, invoiced_month_at
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.meter import LimitStatus
from fairlane.tenancy.payments import Payments
from fairlane.tenancy.periods import DAY_MS
from fairlane.tenancy.pricing import PRICE_SOURCES, Account, PriceList
from fairlane.tenancy.records import Key
from fairlane.tenancy.reports import Row
from fairlane.tenancy.store_api import EVERY_RECORD, Selection, Store

USAGE_PARAMETERS = (*PERIOD_PARAMETERS, "group_by", "format")
INVOICE_PARAMETERS = (*PERIOD_PARAMETERS, "month", "format")
RECORD_PARAMETERS = (*PERIOD_PARAMETERS, "after", "limit", "order", "format")

_PERIOD_COLUMNS = ("from_inclusive", "to_exclusive")
_INVOICE_PAGE = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(
    resources.files(__package__).joinpath("invoice.html").read_text("utf-8")
)
_PAGE_HEADERS = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'"}


class Statements:
    def __init__(self, store: Store, offers: Offers) -> None:
        self._ledger = store.ledger
        self._meter = store.meter
        self._directory = Directory(store.directory)
        self._price_list = PriceList(store.directory)
        self._payments = Payments(store)
        self._offers = offers

    async def usage(self, request: Request, tenant_id: str | None, extras: Row | None = None) -> Response:
        """With no tenant, of them all."""
        groups = reports.GROUPS if tenant_id else reports.SERVER_GROUPS
        group_by = list(
            dict.fromkeys(filter(None, map(str.strip, request.query_params.get("group_by", "").split(","))))
        )
        if not set(group_by) <= set(groups):
            raise invalid("group_by", f"group_by must be a comma-separated list of {one_of(groups)}.")
        period = query_period(request)
        if not tenant_id and (period.start_ms % DAY_MS or period.end_ms % DAY_MS):
            raise invalid(
                "from", "The usage of all tenants is kept by UTC day, so from and to must be midnights in UTC."
            )
        total, rows = await reports.usage(self._ledger, tenant_id, *period[:2], group_by, period.zone)
        columns = reports.usage_columns(group_by)
        if tenant_id and "key" in group_by:
            columns.append("key_name")
            names = {key.id: key.name for key in await self._directory.keys(tenant_id, include_revoked=True)}
            for row in rows:
                row["key_name"] = names.get(row["key"])
        dates = period.document()
        if wants_csv(request):
            return await csv_response(
                [*columns, *_PERIOD_COLUMNS], (row | dates for row in (rows if group_by else [total]))
            )
        data = {"data": await encoded(rows)} if group_by else {}
        currency = (await self._price_list.get()).currency
        return json_response(total | {"currency": currency, "period": dates} | data | (extras or {}))

    async def invoice(self, request: Request, account: Account) -> Response:
        tenant = account.tenant
        form = query_choice(request, "format", ("json", "csv", "html"))
        period = _invoice_period(request, account)
        dates = period.document()
        heading: Row = {"tenant": tenant.id, "name": tenant.name, "currency": account.pricing.currency, "period": dates}
        invoice = heading | await invoices.invoice(self._ledger, self._payments, tenant.id, *period[:2])
        if form == "html":
            return HTMLResponse(_INVOICE_PAGE.render(invoice), headers=_PAGE_HEADERS)
        if form == "csv":
            shared = {"tenant": tenant.id, "currency": account.pricing.currency} | dates
            columns = ("tenant", *invoices.Line._fields, "currency", *_PERIOD_COLUMNS)
            return await csv_response(columns, (line | shared for line in invoice["lines"]))
        return json_response(invoice)

    async def records(self, request: Request, tenant_id: str | None) -> Response:
        period = query_period(request)
        end_ms = period.end_ms if "to" in request.query_params else EVERY_RECORD.end_ms
        selection = Selection(period.start_ms, end_ms, wants_newest_first(request))
        with paging(request) as (after, limit):
            records = await self._ledger.records(tenant_id, after, limit, selection)
        rows = [reports.record_row(each, period.zone) async for some in reports.in_slices(records) for each in some]
        page = page_of(rows, after, limit)
        if wants_csv(request):
            return await csv_response(reports.RECORD_COLUMNS, rows, {"x-next-cursor": page["next"] or ""})
        return json_response(page | {"period": period.document()})

    async def look_up(self, request: Request, tenant_id: str | None) -> Response:
        """With a tenant, only among its own requests. A completion's id has its request's id in it."""
        request_id = request.path_params["request_id"].strip().removeprefix("chatcmpl-").removeprefix("cmpl-")
        record = await self._ledger.find(request_id)
        if record is None or tenant_id not in (None, record.lease.tenant):
            message = (
                "No request has been billed under that id. It may still be running, or it was refused, at no cost."
            )
            raise GatewayError(404, message, code="request_not_found")
        lease = record.lease
        first_id = lease.details.retry_of or lease.request_id
        tries = [await self._ledger.find(each) for each in (first_id, *retry_ids(first_id))]
        key = await self._directory.key_by_id(lease.tenant, lease.labels.key_id)
        extras = {
            "key_name": key and key.name,
            "duration_ms": record.finished_ms - lease.started_ms,
            "other_tries": [reports.record_row(each) for each in tries if each and each.cursor != record.cursor],
        }
        return json_response(reports.record_row(record) | extras)

    async def credits(self, account: Account, *, for_admin: bool = False) -> Response:
        tenant_id = account.tenant.id
        entries = await self._payments.entries("credit", tenant_id)
        status = await self._meter.limit_status(tenant_id)
        return json_response(
            {
                "object": "list",
                "balance": format_money(status.balance),
                "reserved": format_money(status.meter.reserved_spend if status.prepaid else 0),
                "currency": account.pricing.currency,
                "prepaid": account.tenant.prepaid,
                "data": await encoded(entries if for_admin else (replace(each, created_by=None) for each in entries)),
            }
        )

    def prices_in_force(self, account: Account, key: Key | None = None) -> list[Row]:
        """For each model that may be used and each tier, before the tenant's discount."""
        rows = []
        for (model, priced_as), tier in self._offers.bills(account, key):
            found = find_price(account.price_tables, priced_as, tier)
            prices = found.price.as_label().split("/") if found else [None] * 3
            source = {"source": PRICE_SOURCES[found.table] if found else None}
            rows.append({"model": model, "tier": tier, **dict(zip(TOKEN_KINDS, prices, strict=True)), **source})
        return rows


def used_document(status: LimitStatus) -> Row:
    meter = status.meter
    return {
        "open": meter.open_requests,
        "tokens_held": meter.reserved_tokens,
        "tokens_today": meter.day_tokens,
        "tokens_this_month": meter.month_tokens,
        "spend_held": format_money(meter.reserved_spend),
        "spend_today": format_money(meter.day_spend),
        "spend_this_month": format_money(meter.month_spend),
        "balance": format_money(status.balance),
    }


def _invoice_period(request: Request, account: Account) -> Period:
    """Without dates, a month from the tenant's billing day: the one that is named, or the present one."""
    period = query_period(request)
    query = request.query_params
    if "from" in query or "to" in query:
        if "month" in query:
            raise invalid("month", "Give either month, or from and to.")
        return period
    if "month" in query:
        month_ms = invoiced_month(account.tenant, account.plan, *query_month(request, "month"))
    else:
        month_ms = invoiced_month_at(account.tenant, account.plan, int(1000 * time.time()))
    return Period(period.local_midnight_ms(month_ms.start), period.local_midnight_ms(month_ms.stop), period.zone)
