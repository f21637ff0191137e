"""What the routes work with."""

import hmac
import time
from dataclasses import dataclass

from starlette.requests import Request

from fairlane.config import Settings
from fairlane.gateway.dispatch import Dispatcher
from fairlane.gateway.errors import ApiError
from fairlane.gateway.served_model import ServedModel
from fairlane.tenancy.records import Key, hash_secret
from fairlane.tenancy.store import Store


@dataclass(frozen=True)
class Services:
    settings: Settings
    model: ServedModel
    dispatcher: Dispatcher
    store: Store
    admin_hash: str
    kv_capacity_tokens: int

    async def authenticate(self, request: Request) -> Key:
        secret_hash = _bearer_hash(request)
        key = await self.store.key(secret_hash)
        if key is None and self._is_admin(secret_hash):
            raise _unauthorized("This is the admin key; /v1 routes take a tenant's key")
        if key is None:
            raise _unauthorized("The API key is not valid")
        if key.expires_at is not None and key.expires_at <= time.time():
            raise _unauthorized("The API key has expired")
        return key

    def require_admin(self, request: Request) -> None:
        if not self._is_admin(_bearer_hash(request)):
            raise _unauthorized("This route takes the admin key")

    def _is_admin(self, secret_hash: str) -> bool:
        return hmac.compare_digest(secret_hash, self.admin_hash)


def services_of(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


def _bearer_hash(request: Request) -> str:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secret.strip():
        raise _unauthorized("Send an API key in the header 'Authorization: Bearer KEY'")
    return hash_secret(secret.strip())


def _unauthorized(message: str) -> ApiError:
    return ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
