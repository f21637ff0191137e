"""Credits and corrections."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.account.limit_fields import amount
from fairlane.gateway.account.statements import Statements
from fairlane.gateway.admin.lookup import account_in_path
from fairlane.gateway.auth import actor_of
from fairlane.gateway.errors import GatewayError, invalid
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.validation import Strict
from fairlane.money import MAX_AMOUNT, format_money
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.payments import CannotPost, Entry, Kind, Payments
from fairlane.tenancy.records import Tenant
from fairlane.tenancy.store_api import Store

_Text = Annotated[str, Meta(min_length=1, max_length=256)]


class NewCredit(Strict):
    id: _Text
    amount: Any
    reason: _Text | None = None


class NewCorrection(Strict):
    id: _Text
    amount: Any
    reason: _Text
    request_id: _Text | None = None


@dataclass(frozen=True)
class PaymentRoutes:
    bodies: BodyReader
    store: Store
    directory: Directory
    payments: Payments
    statements: Statements

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            route("/admin/tenants/{tenant_id}/credits", POST=self._credit, GET=self._list_credits),
            route("/admin/tenants/{tenant_id}/corrections", POST=self._correct, GET=self._list_corrections),
        ]

    async def _credit(self, request: Request) -> Response:
        tenant = (await account_in_path(request, self.directory)).tenant
        return await self._post(request, "credit", tenant, await self.bodies.read_as(request, NewCredit), None)

    async def _correct(self, request: Request) -> Response:
        tenant = (await account_in_path(request, self.directory, include_deleted=True)).tenant
        body = await self.bodies.read_as(request, NewCorrection)
        record = await self.store.ledger.find(body.request_id) if body.request_id else None
        if body.request_id and not (record and record.lease.tenant == tenant.id):
            raise invalid("request_id", "This tenant has not been billed for a request with that id.")
        return await self._post(request, "correction", tenant, body, body.request_id)

    async def _post(
        self, request: Request, kind: Kind, tenant: Tenant, body: NewCredit | NewCorrection, request_id: str | None
    ) -> Response:
        if (given := amount("amount", body.amount, low=-MAX_AMOUNT)) == "0":
            raise invalid("amount", "amount must not be zero.")
        if not body.id.isprintable():
            raise invalid("id", "id must have only printable characters.")
        actor = actor_of(request)
        entry = Entry(body.id, given, round(time.time(), 6), body.reason, request_id, actor.name)
        try:
            entry, is_new = await self.payments.post(kind, tenant, entry, actor)
        except CannotPost as error:
            raise GatewayError(409, str(error), code=error.code, retryable=False) from error
        balance = format_money((await self.store.meter.limit_status(tenant.id)).balance)
        return json_response(
            msgspec.to_builtins(entry) | {"balance": balance, "prepaid": tenant.prepaid}, 201 if is_new else 200
        )

    async def _list_credits(self, request: Request) -> Response:
        account = await account_in_path(request, self.directory, include_deleted=True)
        return await self.statements.credits(account, for_admin=True)

    async def _list_corrections(self, request: Request) -> Response:
        tenant = (await account_in_path(request, self.directory, include_deleted=True)).tenant
        return json_response({"object": "list", "data": await self.payments.entries("correction", tenant.id)})
