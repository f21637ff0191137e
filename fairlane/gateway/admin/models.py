"""Loading and unloading models."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.config import Settings, parse_model
from fairlane.engine_api import EnginePort
from fairlane.errors import StartupError
from fairlane.gateway.auth import actor_of
from fairlane.gateway.errors import GatewayError, invalid, shorten, unsupported
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.json_decoding import decode_object
from fairlane.gateway.model_keeper import Entry, ModelKeeper
from fairlane.gateway.pipeline.catalogue import Catalogue
from fairlane.gateway.validation import without_nulls
from fairlane.prices import EVERY_MODEL
from fairlane.tenancy.catalogue import StoredCatalogue

MAX_MODELS = 64
MAX_NAME_CHARS = 256


@dataclass(frozen=True)
class ModelRoutes:
    settings: Settings
    bodies: BodyReader
    stored: StoredCatalogue
    keeper: ModelKeeper
    catalogue: Catalogue
    engine: EnginePort

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            route("/admin/models", GET=self._list, POST=self._load),
            route("/admin/models/{name:path}", GET=self._get, DELETE=self._unload),
        ]

    async def _list(self, request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(self._document, self.keeper.entries.values()))})

    async def _get(self, request: Request) -> Response:
        return json_response(self._document(self._find(request)))

    async def _load(self, request: Request) -> Response:
        settings = _model_settings(without_nulls(await self.bodies.read(request, decode_object)))
        self._require_one_rank()
        name = settings["name"]
        await self.keeper.refresh()
        entries = self.keeper.entries
        self._require_free(name)
        if len(entries.keys() - {name}) >= MAX_MODELS:
            raise invalid("model", f"A server may have {MAX_MODELS} models. Unload one first.")
        await self.stored.load_model(name, settings, actor_of(request))
        await self.keeper.refresh()
        return json_response(self._document(entries.get(name) or Entry(name, settings, "loading")), 202)

    async def _unload(self, request: Request) -> Response:
        await self.keeper.refresh()
        entry = self._find(request)
        self._require_one_rank()
        await self.stored.unload_model(entry.name, actor_of(request))
        await self.keeper.refresh()
        return json_response(self._document(entry), 202)

    def _require_free(self, name: str) -> None:
        """A model may come back under an alias that took its name, as it must load before it can be a target again."""
        entry = self.keeper.entries.get(name)
        alias = self.catalogue.aliases.get(name)
        if entry and entry.status == "draining":
            message = f"A model named {name!r} is still being unloaded. Wait until it has gone, and load it again."
        elif entry and entry.status != "failed":
            message = f"A model named {name!r} is {entry.status}. Choose another name, or unload that one."
        elif alias and not (entry or name in alias.models or name in self.catalogue.unloaded_at):
            message = f"The alias {name!r} would hide a model of that name. Choose another name, or delete the alias."
        else:
            return
        raise GatewayError(409, message, param="name", code="model_exists", retryable=False)

    def _require_one_rank(self) -> None:
        if self.settings.ranks > 1:
            raise invalid("model", "A server with tensor or pipeline parallelism serves one model, from its start.")

    def _find(self, request: Request) -> Entry:
        name = request.path_params["name"]
        if not (entry := self.keeper.entries.get(name)):
            raise GatewayError(404, f"There is no model {shorten(name)!r}.", code="model_not_found")
        return entry

    def _document(self, entry: Entry) -> dict[str, Any]:
        document = {**entry.settings, "name": entry.name, "status": entry.status, "error": entry.error}
        if not (model := entry.model):
            return document
        stats = self.engine.stats_of(entry.name)
        return document | {
            "task": model.task,
            "max_model_len": model.context_tokens,
            "weight_bytes": model.capacity.weight_bytes,
            "kv_bytes": stats.kv_bytes,
            "kv_used_tokens": stats.kv_used_tokens,
            "open_requests": model.open_requests,
            "running": stats.running,
            "waiting": stats.waiting,
        }


def check_name(name: str) -> None:
    """Of a model or an alias. It must survive a URL's path, and differ from the price list's wildcard."""
    has_empty_part = bool({"", ".", ".."} & set(name.removeprefix("/").split("/")))
    if len(name) > MAX_NAME_CHARS or not name.isprintable() or name != name.strip() or has_empty_part:
        message = (
            f"name must be 1 to {MAX_NAME_CHARS} printable characters, with no space at either end, "
            "and with more than dots between its slashes."
        )
        raise invalid("name", message)
    if name == EVERY_MODEL:
        raise invalid("name", f"name cannot be {EVERY_MODEL}, which in prices stands for every model.")


def _model_settings(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        settings = parse_model(fields, "The model is not valid")
    except StartupError as error:
        raise invalid("model", f"{str(error)[:1000]}.") from error
    if "chat_template" in settings:  # it would show any of the server's files to whoever has an admin key
        raise unsupported("chat_template", "Set it in the settings file, or put the template in the model's folder.")
    check_name(settings["name"])
    return settings
