"""Reading what has happened: usage, invoices, the ledger and the audit log."""

from dataclasses import dataclass
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.account.statements import INVOICE_PARAMETERS, RECORD_PARAMETERS, USAGE_PARAMETERS, Statements
from fairlane.gateway.account.tables import page_of, paging, wants_newest_first
from fairlane.gateway.admin.lookup import account_in_path, find_account
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.pricing import Account
from fairlane.tenancy.store_api import DirectoryStore

_NO_ACTOR = {"actor": None, "actor_key_id": None}  # as in the entries of format 1


@dataclass(frozen=True)
class RecordRoutes:
    directory: Directory
    directory_store: DirectoryStore  # which holds the audit log
    statements: Statements

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        statements = self.statements
        return [
            route("/admin/usage", ("from", "to", "group_by", "format"), GET=lambda r: statements.usage(r, None)),
            route("/admin/tenants/{tenant_id}/usage", USAGE_PARAMETERS, GET=self._usage),
            route("/admin/tenants/{tenant_id}/invoice", INVOICE_PARAMETERS, GET=self._invoice),
            route("/admin/tenants/{tenant_id}/prices", GET=self._prices),
            route("/admin/ledger", ("tenant", *RECORD_PARAMETERS), GET=self._ledger),
            route("/admin/requests/{request_id}", GET=lambda request: statements.look_up(request, None)),
            route("/admin/audit", ("after", "limit", "order"), GET=self._audit),
        ]

    async def _usage(self, request: Request) -> Response:
        return await self.statements.usage(request, (await self._account(request)).tenant.id)

    async def _invoice(self, request: Request) -> Response:
        return await self.statements.invoice(request, await self._account(request))

    async def _prices(self, request: Request) -> Response:
        account = await self._account(request)
        terms = {"currency": account.pricing.currency, "discount_percent": account.tenant.discount_percent}
        return json_response({"object": "list", "data": self.statements.prices_in_force(account)} | terms)

    async def _ledger(self, request: Request) -> Response:
        if (tenant_id := request.query_params.get("tenant")) is not None:
            await find_account(tenant_id, self.directory, include_deleted=True)
        return await self.statements.records(request, tenant_id)

    async def _audit(self, request: Request) -> Response:
        with paging(request) as (after, limit):
            entries = await self.directory_store.audit_log(after, limit, wants_newest_first(request))
        rows = [{"cursor": cursor} | _NO_ACTOR | msgspec.json.decode(entry) for cursor, entry in entries]
        return json_response(page_of(rows, after, limit))

    async def _account(self, request: Request) -> Account:
        return await account_in_path(request, self.directory, include_deleted=True)
