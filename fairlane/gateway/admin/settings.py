"""GET and PATCH /admin/settings: the step budget and the row limit, which can change on a live server."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from msgspec import UNSET, Meta, UnsetType
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.config import Settings, flag
from fairlane.engine_api import StepBounds, StepSettings
from fairlane.gateway.auth import actor_of
from fairlane.gateway.errors import GatewayError, invalid, shorten
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.json_decoding import decode_object
from fairlane.gateway.live_settings import LiveSettings
from fairlane.gateway.pipeline.catalogue import Catalogue
from fairlane.gateway.validation import Strict, convert
from fairlane.tenancy.step_settings import ByModel

SETTINGS_PATH = "/admin/settings"

_NAMES = StepSettings.__struct_fields__

_Count = Annotated[int, Meta(ge=1)]  # the most depends on the model
Given = dict[str, int | None]


class SettingsChange(Strict):
    """Null puts a setting back as it was at the start. With no model, it is for every model that generates text."""

    model: str | None = None
    max_num_seqs: _Count | UnsetType | None = UNSET
    max_num_batched_tokens: _Count | UnsetType | None = UNSET


@dataclass(frozen=True)
class SettingsRoutes:
    bodies: BodyReader
    live: LiveSettings
    catalogue: Catalogue

    def routes(self, guard: Guard) -> list[Route]:
        return [guarded_route(guard, SETTINGS_PATH, GET=self._get, PATCH=self._change)]

    async def _get(self, request: Request) -> Response:
        await self.live.refresh()
        return json_response(self._document())

    async def _change(self, request: Request) -> Response:
        body = _parse(await self.bodies.read(request, decode_object))
        given = {name: value for name in _NAMES if (value := getattr(body, name)) is not UNSET}
        await self.live.change(partial(self._changed, body.model, given), actor_of(request))
        return json_response(self._document(body.model))

    def _changed(self, model: str | None, given: Given, old: ByModel) -> ByModel:
        """All models' or none. What is stored for a model that is not loaded can only be put back."""
        bounds = self.live.bounds()
        names = [*bounds] if any(given.values()) else [*bounds, *old]
        if model is not None:
            if model not in names:
                raise self._not_adjustable(model)
            names = [model]
        elif not names and any(given.values()):
            raise invalid("model", "These settings are for models that generate text, and none is loaded.")
        new = {name: replace(old.get(name, StepSettings()), **given) for name in names}
        for name in new.keys() & bounds.keys():
            _check(name, given, bounds[name], new[name])
        return {**old, **new}

    def _not_adjustable(self, model: str) -> GatewayError:
        if model in self.catalogue.models:
            return invalid("model", f"These settings are for models that generate text, and {model!r} does not.")
        message = f"No model named {shorten(model)!r} is loaded."
        return GatewayError(404, message, param="model", code="model_not_found")

    def _document(self, model: str | None = None) -> dict[str, Any]:
        """The values at the top are those of `model`, or else of the first."""
        overrides = self.live.overrides
        entries = {
            name: _entry(name, bounds, overrides.get(name, StepSettings()))
            for name, bounds in self.live.bounds().items()
        }
        top = entries.get(model or "") or next(iter(entries.values()), {})
        values = {name: top.get(name) for name in ("model", *_NAMES)}
        return values | {"role": self.live.role, "overrides": overrides, "data": list(entries.values())}


def _parse(fields: dict[str, Any]) -> SettingsChange:
    for name in fields:
        if name in Settings.__struct_fields__ and name not in SettingsChange.__struct_fields__:
            message = f"{name} changes only with a restart. A live server can change {' and '.join(_NAMES)}."
            raise invalid(name, message, "unsupported_parameter")
    return convert(fields, SettingsChange)


def _check(model: str, given: Given, bounds: StepBounds, new: StepSettings) -> None:
    for name, most in _maxima(bounds).items():
        if (given.get(name) or 0) > most:
            message = (
                f"{name} must be from 1 to {most:,}, which is what the buffers of {model!r} were sized for when it "
                f"was loaded. For more, restart with a higher {flag(name)}."
            )
            raise invalid(name, message)
    if (given.get("max_num_seqs") or 0) > (budget_tokens := bounds.budget_under(new)):
        message = (
            f"max_num_seqs must not be more than max_num_batched_tokens, which is {budget_tokens:,} for {model!r}: "
            "each running sequence takes a token in each step."
        )
        raise invalid("max_num_seqs", message)


def _maxima(bounds: StepBounds) -> dict[str, int]:
    return {"max_num_seqs": bounds.rows, "max_num_batched_tokens": bounds.max_budget_tokens}


def _entry(model: str, bounds: StepBounds, settings: StepSettings) -> dict[str, Any]:
    def under(each: StepSettings) -> dict[str, int]:
        return {"max_num_seqs": bounds.rows_under(each), "max_num_batched_tokens": bounds.budget_under(each)}

    return {"model": model, **under(settings), "at_start": under(StepSettings()), "maximum": _maxima(bounds)}
