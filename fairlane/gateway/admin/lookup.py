"""Finds the tenant that an admin route names."""

from starlette.requests import Request

from fairlane.gateway.errors import GatewayError, shorten
from fairlane.tenancy.directory import Directory
from fairlane.tenancy.pricing import Account


async def account_in_path(request: Request, directory: Directory, *, include_deleted: bool = False) -> Account:
    return await find_account(request.path_params["tenant_id"], directory, include_deleted=include_deleted)


async def find_account(tenant_id: str, directory: Directory, *, include_deleted: bool = False) -> Account:
    account = await directory.account(tenant_id)
    if account is None or (account.tenant.deleted and not include_deleted):
        raise tenant_not_found(tenant_id)
    return account


def tenant_not_found(tenant_id: str) -> GatewayError:
    return GatewayError(404, f"There is no tenant {shorten(tenant_id)!r}.", code="tenant_not_found")
