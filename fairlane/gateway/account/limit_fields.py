"""Reads amounts and limits from a request's body."""

from typing import Any

from fairlane.gateway.errors import invalid
from fairlane.money import parse_decimal
from fairlane.tenancy.meter import SPEND_LIMITS
from fairlane.tenancy.records import Limits

UNLIMITED = "unlimited"


def amount(param: str, value: object, **bounds: int) -> str:
    try:
        return parse_decimal(value, **bounds)
    except ValueError as error:
        raise invalid(param, f"{param} must be {error}.") from error


def given_limits(value: object) -> dict[str, Any]:
    """The field `limits`, with its amounts spelled as they are stored. Null stands for a null in each."""
    if value is None:
        return dict.fromkeys(Limits.__struct_fields__)
    if not isinstance(value, dict):
        raise invalid("limits", "limits must be an object.")
    return {name: _limit(name, each) for name, each in value.items()}


def _limit(name: str, value: object) -> object:
    return amount(f"limits.{name}", value) if name in SPEND_LIMITS and value not in (None, UNLIMITED) else value
