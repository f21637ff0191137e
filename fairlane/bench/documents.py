"""The structured workloads' tasks: turn a one-line order note into a JSON document of five fields, or of enums."""

import json
import random
from typing import Any

import jsonschema_rs

from fairlane.bench.words import WORDS

_PRODUCTS = ["laptop", "monitor", "keyboard", "printer", "headset"]
_SHIPPING = ["standard", "express", "pickup"]
_FIRST_NAMES = ["Ada", "Bruno", "Chen", "Dalia", "Emeka", "Freya", "Goran", "Hana", "Ivan", "Jorge", "Keiko", "Liam"]
_LAST_NAMES = ["Adams", "Baker", "Costa", "Diaz", "Evans", "Fischer", "Garcia", "Hughes", "Ito", "Jensen", "Khan"]
_PAYMENTS = ["It is paid already.", "Payment is still due.", "They paid by card.", "Send an invoice later."]

SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "customer": {"type": "string", "maxLength": 40},
        "product": {"type": "string", "enum": _PRODUCTS},
        "shipping": {"type": "string", "enum": _SHIPPING},
        "quantity": {"type": "integer", "minimum": 1, "maximum": 99},
        "paid": {"type": "boolean"},
    },
    "required": ["customer", "product", "shipping", "quantity", "paid"],
    "additionalProperties": False,
}


def enum_schema(fields: int, choices: int) -> dict[str, Any]:
    """Its names and values are common words."""
    rng = random.Random(0)
    properties = {name: {"type": "string", "enum": rng.sample(WORDS, choices)} for name in rng.sample(WORDS, fields)}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def response_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"name": "order", "strict": True, "schema": schema}}


def order_note(rng: random.Random) -> str:
    return (
        f"Order {rng.randrange(10_000, 100_000)}: {rng.choice(_FIRST_NAMES)} {rng.choice(_LAST_NAMES)} wants "
        f"{rng.randint(2, 99)} {rng.choice(_PRODUCTS)}s by {rng.choice(_SHIPPING)} shipping. {rng.choice(_PAYMENTS)} "
        "Write this order as JSON."
    )


def is_valid(schema: dict[str, Any], text: str) -> bool:
    try:
        return jsonschema_rs.is_valid(schema, json.loads(text))
    except ValueError:
        return False
