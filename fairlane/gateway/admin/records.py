"""Reading what has happened: usage, the ledger, the audit log and the server's status."""

import hashlib
import time

import msgspec
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from fairlane import __version__
from fairlane.gateway.admin import tenants
from fairlane.gateway.errors import invalid, json_response
from fairlane.gateway.services import Services
from fairlane.gateway.usage import csv_response, usage_reply, wants_csv
from fairlane.tenancy.reports import RECORD_COLUMNS, Row, record_row

MAX_PAGE = 1000


async def usage(request: Request, services: Services) -> Response:
    tenant = await tenants.find(request.path_params["tenant_id"], services, even_deleted=True)
    return await usage_reply(request, services, tenant.id)


async def ledger(request: Request, services: Services) -> Response:
    if (tenant_id := request.query_params.get("tenant")) is not None:
        await tenants.find(tenant_id, services, even_deleted=True)
    after, limit = _page(request)
    page = _listing(list(map(record_row, await services.store.records(tenant_id, after, limit))), after, limit)
    if wants_csv(request):
        return csv_response(RECORD_COLUMNS, page["data"], {"x-next-cursor": page["next"] or ""})
    return json_response(page)


async def audit(request: Request, services: Services) -> Response:
    after, limit = _page(request)
    rows = [
        {"cursor": cursor} | msgspec.json.decode(entry)
        for cursor, entry in await services.store.audit_log(after, limit)
    ]
    return json_response(_listing(rows, after, limit))


async def status(request: Request, services: Services) -> Response:
    settings = replace(services.settings, redis_url=services.settings.redis_url and "(set)")  # it may hold a password
    guidance = services.dispatcher.engine.load.guidance
    return json_response(
        {
            "version": __version__,
            "model": services.model.name,
            "backend": settings.backend,
            "kv_capacity_tokens": services.kv_capacity_tokens,
            "load": services.dispatcher.engine.load,
            "event_loop_s": time.thread_time(),
            "grammar": {
                "pruned_share": guidance.pruned_rows / max(1, guidance.sampled_rows),
                "forced_share": guidance.forced_tokens / max(1, guidance.tokens),
                "invalid_documents": services.grammars.invalid_documents if services.grammars else 0,
            },
            "settings": settings,
            "settings_hash": hashlib.sha256(msgspec.json.encode(settings)).hexdigest()[:16],
        }
    )


def _page(request: Request) -> tuple[str | None, int]:
    limit = request.query_params.get("limit", str(MAX_PAGE))
    if not (limit.isascii() and limit.isdigit() and len(limit) < 9 and 1 <= int(limit) <= MAX_PAGE):
        raise invalid("limit", f"limit must be from 1 to {MAX_PAGE}")
    return request.query_params.get("after") or None, int(limit)


def _listing(rows: list[Row], after: str | None, limit: int) -> Row:
    return {
        "object": "list",
        "data": rows,
        "next": rows[-1]["cursor"] if rows else after,
        "has_more": len(rows) == limit,
    }
