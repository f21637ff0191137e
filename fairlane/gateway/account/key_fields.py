"""What a request may set of a key, and the rule that a tenant's key makes no key wider than itself."""

import time
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from fairlane.gateway.account.limit_fields import UNLIMITED, given_limits
from fairlane.gateway.errors import GatewayError, forbidden, invalid
from fairlane.gateway.validation import Strict, convert, without_nulls
from fairlane.money import to_money
from fairlane.tenancy.directory import KeySettings
from fairlane.tenancy.records import DEFAULT_SCOPES, KEY_SCOPES, NO_LIMITS, KeyScope, Limits, Models, Name

_MAX_TIMESTAMP = 253_402_300_799  # the end of the year 9999

_Expiry = Annotated[int, Meta(le=_MAX_TIMESTAMP)] | None


class KeyFields(Strict):
    name: Name | None = None
    expires_at: _Expiry = None
    scopes: Annotated[list[KeyScope], Meta(max_length=16)] | None = None
    models: Models | None = None
    limits: Limits = NO_LIMITS


class Rotation(Strict):
    expires_at: _Expiry = None
    grace_seconds: Annotated[int, Meta(ge=0, le=366 * 86_400)] = 0


def require_future(expires_at: int | None) -> None:
    if expires_at is not None and expires_at <= time.time():
        raise invalid("expires_at", "expires_at must be a time in the future, in Unix seconds.")


def patched(settings: KeySettings, fields: dict[str, Any]) -> KeySettings:
    """Limits are set one by one. A null removes a limit, or resets another field to its default."""
    document = msgspec.to_builtins(settings._asdict())
    given = given_limits(fields.get("limits", {}))
    limits = document["limits"] | {name: None if value == UNLIMITED else value for name, value in given.items()}
    body = convert(without_nulls(document | fields) | {"limits": limits}, KeyFields)
    if body.expires_at != settings.expires_at:
        require_future(body.expires_at)
    scopes = DEFAULT_SCOPES if body.scopes is None else tuple(scope for scope in KEY_SCOPES if scope in body.scopes)
    return KeySettings(body.name, body.expires_at, scopes, body.models, body.limits)


def inherited_from(maker: KeySettings) -> KeySettings:
    """A new key's defaults."""
    return maker._replace(name=None, scopes=tuple(scope for scope in DEFAULT_SCOPES if scope in maker.scopes))


def require_within(settings: KeySettings, caller: KeySettings) -> None:
    if not set(settings.scopes) <= set(caller.scopes):
        raise _wider("scopes", caller.scopes)
    if caller.models is not None and (settings.models is None or not set(settings.models) <= set(caller.models)):
        raise _wider("models", caller.models)
    if caller.expires_at is not None and (settings.expires_at or _MAX_TIMESTAMP) > caller.expires_at:
        raise _wider("expires_at", [caller.expires_at])
    for name in Limits.__struct_fields__:
        most = getattr(caller.limits, name)
        wanted = getattr(settings.limits, name)
        if most is not None and (wanted is None or to_money(str(wanted)) > to_money(str(most))):
            raise _wider(f"limits.{name}", [most])


def _wider(param: str, own: Iterable[object]) -> GatewayError:
    values = ", ".join(map(str, own)) or "none"
    return forbidden(f"A key cannot make or change a key that is wider than itself. Its own {param}: {values}.", param)
