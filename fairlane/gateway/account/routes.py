"""A tenant's own usage, invoices, requests and balance."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.account.keys import KeyManager
from fairlane.gateway.account.statements import (
    INVOICE_PARAMETERS,
    RECORD_PARAMETERS,
    USAGE_PARAMETERS,
    Statements,
    used_document,
)
from fairlane.gateway.auth import Authenticator, Caller, caller_of
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.http.middleware import tab_of
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Handler, guarded_route
from fairlane.money import format_money
from fairlane.tenancy.meter import MAX_PROMPT_TOKENS, LimitStatus
from fairlane.tenancy.records import Limits
from fairlane.tenancy.reports import Row
from fairlane.tenancy.store_api import MeterStore
from fairlane.tenancy.stores.lanes import Lanes

_TURN_WAIT_S = 10


def _too_many_reports() -> GatewayError:
    message = "Too many reports at once: an account's reports are made one at a time. Try again shortly."
    return GatewayError(429, message, code="rate_limit_exceeded", retry_after_ms=1000)


@dataclass(frozen=True)
class AccountRoutes:
    statements: Statements
    keys: KeyManager
    meter: MeterStore
    _turns: Lanes = field(init=False, default_factory=lambda: Lanes(1, _TURN_WAIT_S, _too_many_reports))

    def routes(self, auth: Authenticator) -> list[Route]:
        usage = auth.tenant_guard("usage")
        keys = auth.tenant_guard("keys")
        turn = self._in_turn
        statements = self.statements
        return [
            guarded_route(auth.tenant_guard(None), "/v1/account", GET=turn(self._account)),
            guarded_route(usage, "/v1/usage", USAGE_PARAMETERS, GET=turn(self._usage)),
            guarded_route(
                usage,
                "/v1/invoice",
                INVOICE_PARAMETERS,
                GET=turn(lambda r, caller: statements.invoice(r, caller.account)),
            ),
            guarded_route(usage, "/v1/credits", GET=turn(lambda _, caller: statements.credits(caller.account))),
            guarded_route(
                usage,
                "/v1/requests",
                RECORD_PARAMETERS,
                GET=turn(lambda r, caller: statements.records(r, caller.tenant.id)),
            ),
            guarded_route(
                usage, "/v1/requests/{request_id}", GET=turn(lambda r, caller: statements.look_up(r, caller.tenant.id))
            ),
            *self.keys.routes(
                keys, "/v1/keys", lambda handle: turn(lambda r, caller: handle(r, caller.tenant.id, caller.key))
            ),
        ]

    def _in_turn(self, handle: Callable[[Request, Caller], Awaitable[Response]]) -> Handler:
        """Its time is charged to the tenant. That is mostly the store's, whose work cannot be measured here."""

        async def handler(request: Request) -> Response:
            caller = caller_of(request)
            async with self._turns.enter(caller.tenant.id):
                await tab_of(request).wait_for_turn()
                began_s = time.monotonic()
                try:
                    return await handle(request, caller)
                finally:
                    tab_of(request).spend(time.monotonic() - began_s)

        return handler

    async def _account(self, request: Request, caller: Caller) -> Response:
        tenant = caller.tenant
        key = await self.keys.document(caller.key)
        document = {"id": tenant.id, "name": tenant.name, "currency": caller.account.pricing.currency, "key": key}
        if "usage" not in caller.key.scopes:
            return json_response(document)
        status = await self.meter.limit_status(tenant.id, caller.key.id)
        shown = ("plan", "prepaid", "billing_day", "discount_percent", "default_service_tier", "max_service_tier")
        prices = self.statements.prices_in_force(caller.account, caller.key)
        extras = {"used": used_document(status), "prices": prices}
        return json_response(document | {name: getattr(tenant, name) for name in shown} | _allowances(status) | extras)

    async def _usage(self, request: Request, caller: Caller) -> Response:
        status = await self.meter.limit_status(caller.tenant.id, caller.key.id)
        return await self.statements.usage(request, caller.tenant.id, _allowances(status))


def _allowances(status: LimitStatus) -> Row:
    """The limits are the tenant's. What remains is the least of what it and the caller's key have."""
    tightest = status.tightest()
    remaining = {name: (each := tightest.get(name)) and each.shown(each.remaining) for name in Limits.__struct_fields__}
    remaining[MAX_PROMPT_TOKENS] = status.max_prompt_tokens
    balance = format_money(status.balance) if status.prepaid else None
    return {"limits": status.scopes[0].limits, "remaining": remaining, "balance": balance}
