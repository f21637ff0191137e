"""Setting aliases, and reading how their shadow models compare."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, structs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from fairlane.gateway.admin.models import check_name
from fairlane.gateway.auth import actor_of
from fairlane.gateway.errors import GatewayError, invalid, shorten
from fairlane.gateway.http.body import BodyReader
from fairlane.gateway.http.responses import json_response
from fairlane.gateway.http.routing import Guard, guarded_route
from fairlane.gateway.model_keeper import ModelKeeper
from fairlane.gateway.pipeline.catalogue import Catalogue, HostedModel
from fairlane.gateway.pipeline.request import Count, Probability
from fairlane.gateway.pipeline.shadow import ShadowTraffic
from fairlane.gateway.validation import Strict
from fairlane.tenancy.catalogue import Alias, AliasTarget, Shadow, StoredCatalogue

MAX_ALIASES = 1000


class _Target(Strict):
    model: str
    weight: Annotated[float, Meta(ge=0, le=1e9)] = 1
    min_prompt_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    max_prompt_tokens: Count | None = None


class _Shadow(Strict):
    model: str
    share: Probability = 1


class NewAlias(Strict):
    targets: Annotated[list[_Target], Meta(min_length=1, max_length=16)]
    shadow: _Shadow | None = None


@dataclass(frozen=True)
class AliasRoutes:
    bodies: BodyReader
    stored: StoredCatalogue
    keeper: ModelKeeper
    catalogue: Catalogue
    shadow_traffic: ShadowTraffic

    def routes(self, guard: Guard) -> list[Route]:
        route = partial(guarded_route, guard)
        return [
            route("/admin/aliases", GET=self._list),
            route("/admin/aliases/{name:path}", GET=self._get, PUT=self._put, DELETE=self._delete),
        ]

    async def _list(self, request: Request) -> Response:
        aliases = sorted(self.catalogue.aliases.values(), key=lambda alias: alias.name)
        return json_response({"object": "list", "data": list(map(self._document, aliases))})

    async def _get(self, request: Request) -> Response:
        return json_response(self._document(self._find(request)))

    async def _put(self, request: Request) -> Response:
        check_name(name := request.path_params["name"])
        body = await self.bodies.read_as(request, NewAlias)
        await self.keeper.refresh()
        if len(self.catalogue.aliases.keys() - {name}) >= MAX_ALIASES:
            raise invalid("name", f"A server may have {MAX_ALIASES:,} aliases. Delete one first.")
        targets = tuple(AliasTarget(**structs.asdict(target)) for target in body.targets)
        self._check_models(body)
        _check_lengths(targets)
        shadow = Shadow(body.shadow.model, body.shadow.share) if body.shadow else None
        await self.stored.set_alias(name, targets, shadow, actor_of(request))
        await self.keeper.refresh()
        return await self._get(request)

    async def _delete(self, request: Request) -> Response:
        await self.keeper.refresh()
        name = self._find(request).name
        await self.stored.delete_alias(name, actor_of(request))
        await self.keeper.refresh()
        return json_response({"name": name, "deleted": True})

    def _check_models(self, body: NewAlias) -> None:
        named = {f"targets[{index}].model": target.model for index, target in enumerate(body.targets)}
        if body.shadow:
            named["shadow.model"] = body.shadow.model
        models = {param: model for param, name in named.items() if (model := self._model(param, name))}
        for param, model in models.items():
            if model.task != (task := next(iter(models.values())).task):
                raise invalid(
                    param, f"An alias's models must all have one task, and these have {task} and {model.task}."
                )
            if body.shadow and model.task != "generate":
                raise invalid("shadow", "Only a model that generates text can have a shadow.")

    def _model(self, param: str, name: str) -> HostedModel | None:
        """None while it loads."""
        if name in self.catalogue.models or name in self.catalogue.loading:
            return self.catalogue.models.get(name)
        message = f"{param} must be a loaded model, and {shorten(name)!r} is not. GET /admin/models lists them."
        raise invalid(param, message, "model_not_found")

    def _find(self, request: Request) -> Alias:
        name = request.path_params["name"]
        if not (alias := self.catalogue.aliases.get(name)):
            raise GatewayError(404, f"There is no alias {shorten(name)!r}.", code="alias_not_found")
        return alias

    def _document(self, alias: Alias) -> dict[str, Any]:
        statuses = self.keeper.statuses()
        return structs.asdict(alias) | {
            "updated_at": int(alias.updated_at),
            "model_statuses": {name: statuses.get(name, "not_loaded") for name in alias.models},
            "shadow_report": self.shadow_traffic.report(alias) if alias.shadow else None,
        }


def _check_lengths(targets: tuple[AliasTarget, ...]) -> None:
    """Every prompt up to the longest that is taken must have a target."""
    for index, target in enumerate(targets):
        if target.max_prompt_tokens and not target.takes(target.max_prompt_tokens):
            param = f"targets[{index}].min_prompt_tokens"
            raise invalid(param, f"{param} is above its max_prompt_tokens.")
    if not (weighted := [target for target in targets if target.weight]):
        raise invalid("targets", "Give at least one target a weight above 0.")
    if len({(target.model, target.min_prompt_tokens) for target in targets}) < len(targets):
        raise invalid("targets", "targets names a model twice for the same prompts.")
    for tokens in (1, *(target.max_prompt_tokens + 1 for target in weighted if target.max_prompt_tokens)):
        has_longer = any((target.min_prompt_tokens or 0) > tokens for target in weighted)
        if has_longer and not any(target.takes(tokens) for target in weighted):
            raise invalid("targets", f"No target takes a prompt of length {tokens:,}. Close that gap.")
