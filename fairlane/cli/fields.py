"""The options that set the fields of a tenant, a plan or a key, and the request body that they make."""

from collections.abc import Callable, Mapping
from typing import Any

import click

from fairlane.cli import values
from fairlane.cli.options import Command
from fairlane.config import flag
from fairlane.engine_api import SERVICE_TIERS
from fairlane.tenancy.meter import SPEND_LIMITS
from fairlane.tenancy.records import Limits

Options = Callable[[Command], Command]

_MONTH = "month, from the billing day,"
_LIMIT_HELP = {
    "requests_per_minute": "Requests per minute that {} may send",
    "tokens_per_minute": "Prompt plus output tokens per minute that {} may use",
    "max_concurrent": "Requests that {} may have open at once",
    "tokens_per_day": "Prompt plus output tokens per UTC day that {} may use",
    "tokens_per_month": f"Prompt plus output tokens per {_MONTH} that {{}} may use",
    "spend_per_day": "Amount of the server's currency per UTC day that {} may spend",
    "spend_per_month": f"Amount of the server's currency per {_MONTH} that {{}} may spend",
    "max_prompt_tokens": "Tokens in the longest prompt that {} may send",
}
_PRICES = values.json_object(parse_float=str)
_PRICE_EXAMPLE = '{"default": {"input": 0.1, "output": 0.4}}'


def together(*options: Options) -> Options:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def field_option(name: str, value: values.Value, help_text: str) -> Options:
    """It also takes `none`, which is sent as null."""
    return click.option(flag(name), type=value.or_none(), help=help_text)


def limit_options(who: str, words_help: str) -> Options:
    """`words_help` says what `none` and `unlimited` mean."""

    def option(name: str) -> Options:
        number = values.AMOUNT if name in SPEND_LIMITS else values.WHOLE
        help_text = f"{_LIMIT_HELP[name].format(who)}; {words_help}."
        return field_option(name, number.or_word("unlimited", "unlimited"), help_text)

    return together(*map(option, Limits.__struct_fields__))


def models_option(who: str, none_means: str) -> Options:
    help_text = f"Models that {who} may use, comma-separated; none is {none_means}."
    return field_option("models", values.list_of(values.text("MODEL")), help_text)


def account_options(*, of_plan: bool) -> Options:
    """The fields that tenants and plans have in common."""
    who = "each tenant on the plan" if of_plan else "the tenant"
    inherited = "" if of_plan else "the plan's value, or else "
    unset_limit = "leaves it to each tenant" if of_plan else "is the plan's limit, or else no limit"
    tier = values.one_of(SERVICE_TIERS)

    def setting(name: str, value: values.Value, help_text: str, default: str) -> Options:
        return field_option(name, value, f"{help_text}; none is {inherited}{default}.")

    return together(
        field_option("name", values.text("NAME"), "Name to show beside the id; none removes it."),
        setting("metadata", values.json_object(float), "Your own notes, as a JSON object that replaces the last", "{}"),
        setting(
            "weight",
            values.Value("NUMBER", lambda text: float(values.parse_amount(text))),
            f"Share of a busy server that {who} gets, relative to other tenants' weights",
            "1",
        ),
        setting("max_service_tier", tier, f"Highest service_tier that {who} may use", "default"),
        setting("default_service_tier", tier, "The service_tier of a request that names no tier", "default"),
        limit_options(who, f"unlimited is no limit, and none {unset_limit}"),
        models_option(who, f"{inherited}all of them"),
        setting(
            "cache_group",
            values.text("NAME"),
            "Share the prefix cache with the other tenants in this group",
            "a private cache",
        ),
        field_option(
            "prices",
            _PRICES,
            f"Prices per million tokens that {who} pays, by tier, such as {_PRICE_EXAMPLE}. "
            "Prices that it does not name stay; none removes them all.",
        ),
        field_option(
            "model_prices",
            _PRICES,
            f'Prices per million tokens that {who} pays, by model and tier, such as {{"MODEL": {_PRICE_EXAMPLE}}}. '
            "Prices that it does not name stay; none removes them all.",
        ),
        setting("discount_percent", values.percent(values.AMOUNT), "Percent taken off every price, 0 to 100", "0"),
        setting(
            "billing_day", values.whole("DAY", 1, 31), "Day of the month, 1 to 31, that begins a billing month", "1"
        ),
        click.option(
            "--prepaid/--postpaid",
            default=None,
            help=f"Let {who} spend only a balance of credits, or bill it afterwards.",
        ),
        setting(
            "low_balance",
            values.AMOUNT,
            "Prepaid balance, in the server's currency, at which webhooks get balance.low",
            "a fifth of the latest credit",
        ),
        click.option(
            "--suspend/--resume", "suspended", default=None, help=f"Refuse requests from {who}, or accept them again."
        ),
    )


def body_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """The admin API's document for the options that were given."""
    body: dict[str, Any] = {}
    for name, value in options.items():
        if value is not None:
            fields = body.setdefault("limits", {}) if name in Limits.__struct_fields__ else body
            fields[name] = None if value is values.NULL else value
    return body
