"""Applies a request's fields to a tenant or a plan, and shows either as JSON."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from fairlane.gateway.account.limit_fields import UNLIMITED, amount, given_limits
from fairlane.gateway.errors import invalid, shorten
from fairlane.gateway.validation import convert
from fairlane.prices import DISCOUNT_DECIMALS, TOKEN_KINDS, plain_prices
from fairlane.tenancy.plans import DEFAULT_SETTINGS, LIMIT_PREFIX, Plan, on_plan, overrides_of, settings_of
from fairlane.tenancy.records import Tenant

MAX_METADATA_BYTES = 8 << 10
MAX_PRICED_MODELS = 200

_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_READ_ONLY = ("id", "created_at", "deleted", "past_billing_days")
_SHOWN_ONLY = ("overrides", "used", "refused", "tenants")  # a document that is sent back has them
_PRICE_FIELDS = ("prices", "model_prices")


def new_id(fields: dict[str, Any]) -> str:
    if not (isinstance(given := fields.get("id"), str) and _ID.fullmatch(given)):
        message = "id must be 1 to 64 letters, digits, hyphens or underscores, starting with a letter or digit."
        raise invalid("id", message)
    return given


def merged_prices(old: Any, patch: Any, path: str) -> Any:
    """What the patch does not name stays, at any depth. A null removes what it names."""
    if not isinstance(patch, dict):
        return patch
    kept = dict(old) if isinstance(old, dict) else {}
    for name, value in patch.items():
        kept[name] = merged_prices(kept.get(name), value, f"{path}.{shorten(name)}")
    kept = {name: value for name, value in kept.items() if value not in (None, {})}
    is_price = kept and kept.keys() <= set(TOKEN_KINDS) and not any(isinstance(each, dict) for each in kept.values())
    if is_price and not kept.keys() >= {"input", "output"}:
        raise invalid(path.partition(".")[0], f"{path} needs both input and output.")
    return kept


def patched(tenant: Tenant, fields: dict[str, Any], plan: Plan | None = None) -> Tenant:
    """Limits and prices are set one by one. A null goes back to the plan's value, or else to the default.

    In a document that is sent back whole, the values that the tenant has from `plan` stay the plan's.
    """
    document = msgspec.to_builtins(tenant)
    overrides = set(overrides_of(tenant))
    in_force = settings_of(on_plan(tenant, plan))
    for name, value in _flattened(fields).items():
        if name in _READ_ONLY and value != document[name]:
            raise invalid(name, f"{name} is read-only.")
        if "overrides" in fields and name in in_force and value == in_force[name]:
            continue
        if name in DEFAULT_SETTINGS:
            (overrides.discard if value is None else overrides.add)(name)
        if name.startswith(LIMIT_PREFIX) and name not in fields:
            document["limits"][name.removeprefix(LIMIT_PREFIX)] = None if value == UNLIMITED else value
        elif value is None:
            document.pop(name, None)
        else:
            document[name] = (
                merged_prices(document[name], value, name) if name in _PRICE_FIELDS else _as_stored(name, value)
            )
    new = replace(convert(document, Tenant), overrides=sorted(overrides))
    if len(new.model_prices) > MAX_PRICED_MODELS:
        raise invalid("model_prices", f"model_prices may name {MAX_PRICED_MODELS} models at most.")
    return new


def patched_plan(plan: Plan, fields: dict[str, Any]) -> Plan:
    """A plan's fields are checked as those of a tenant that has set all of them itself."""
    if "plan" in fields:
        raise invalid("plan", "A plan cannot be on another plan.")
    blank = Tenant(plan.id, plan.created_at, name=plan.name, prices=plan.prices, model_prices=plan.model_prices)
    tenant = patched(replace(on_plan(blank, plan), overrides=list(plan.settings)), fields)
    settings = {name: value for name, value in settings_of(tenant).items() if name in overrides_of(tenant)}
    return replace(plan, name=tenant.name, settings=settings, prices=tenant.prices, model_prices=tenant.model_prices)


def tenant_document(tenant: Tenant, plan: Plan | None) -> dict[str, Any]:
    """With the settings in force. `overrides` names those that it has set itself, which no plan changes."""
    document = msgspec.to_builtins(on_plan(tenant, plan))
    del document["past_billing_days"]
    prices = {name: plain_prices(getattr(tenant, name)) for name in _PRICE_FIELDS}
    return {**document, **prices, "overrides": overrides_of(tenant)}


def plan_document(plan: Plan) -> dict[str, Any]:
    """With only the settings that it has."""
    settings = dict(plan.settings)
    names = [name for name in settings if name.startswith(LIMIT_PREFIX)]
    limits = {name.removeprefix(LIMIT_PREFIX): settings.pop(name) for name in names}
    limits = {name: UNLIMITED if limit is None else limit for name, limit in limits.items()}
    prices = {name: plain_prices(getattr(plan, name)) for name in _PRICE_FIELDS}
    return {"id": plan.id, "created_at": plan.created_at, "name": plan.name, **settings, "limits": limits, **prices}


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    limits = {LIMIT_PREFIX + name: value for name, value in given_limits(fields.get("limits", {})).items()}
    return {name: value for name, value in fields.items() if name not in ("limits", *_SHOWN_ONLY)} | limits


def _as_stored(name: str, value: Any) -> Any:
    if name == "discount_percent":
        return amount(name, value, high=100, places=DISCOUNT_DECIMALS)
    if name == "low_balance":
        return amount(name, value)
    if name == "metadata" and len(msgspec.json.encode(value)) > MAX_METADATA_BYTES:
        raise invalid(name, f"metadata may take {MAX_METADATA_BYTES:,} bytes at most, as JSON.")
    return "priority" if name.endswith("_service_tier") and value == "fast" else value
