"""The errors that end a request. They belong to no API: each API's adapter writes them in its own format."""

import logging
import traceback
from collections.abc import Iterable, Mapping

from fairlane.tenancy.meter import LimitStatus
from fairlane.tenancy.store_api import LedgerUnavailable, StoreUnavailable

logger = logging.getLogger(__name__)

_MAX_QUOTED_CHARS = 80


class GatewayError(Exception):
    """The message is for the caller, who may know nothing of this server."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str,
        param: str | None = None,
        retryable: bool = True,
        retry_after_ms: int | None = None,
        limit_status: LimitStatus | None = None,
        limit: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        """`retryable=False` tells a client library not to retry a status that it would otherwise retry."""
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code
        self.param = param
        self.retryable = retryable
        self.retry_after_ms = retry_after_ms
        self.limit_status = limit_status  # set if one of the tenant's limits refused the request
        self.limit = limit  # its title
        self.headers = headers or {}  # only those that HTTP itself defines


class RequestAborted(Exception):
    """Nobody is waiting for the reply: the client disconnected, or the batch was stopped."""


def as_gateway_error(error: Exception, request_id: str) -> GatewayError:
    """Logs an unexpected exception, and keeps its text from the caller."""
    if isinstance(error, GatewayError):
        return error
    if isinstance(error, StoreUnavailable):
        logger.error("The store failed during request %s: %s", request_id, error)
        return ledger_unavailable() if isinstance(error, LedgerUnavailable) else store_unavailable()
    logger.error("Request %s failed", request_id, exc_info=error)
    message = f"The server had an internal error. If you report it, quote the request id {request_id}."
    return GatewayError(500, message, code="internal_error")


def release_frames(error: BaseException) -> None:
    """For an error that has been handled. Its frames hold its request, in cycles that are collected much later."""
    earlier = [each for each in {error.__cause__, error.__context__} if each]
    traceback.clear_frames(error.__traceback__)
    error.__traceback__ = error.__cause__ = error.__context__ = None
    for each in earlier:
        release_frames(each)


def invalid(param: str, message: str, code: str = "invalid_value") -> GatewayError:
    return GatewayError(400, message, param=param, code=code)


def missing(param: str) -> GatewayError:
    return invalid(param, f"{param} is required.", "missing_required_parameter")


def unsupported(param: str, remedy: str = "Leave it out.") -> GatewayError:
    return invalid(param, f"{param} is not supported. {remedy}", "unsupported_parameter")


def store_unavailable() -> GatewayError:
    message = "The server cannot reach its storage. Try again shortly."
    return GatewayError(503, message, code="store_unavailable", headers={"retry-after": "1"})


def ledger_unavailable() -> GatewayError:
    message = "The server cannot use its database of usage records, which this request needs. Try again shortly."
    return GatewayError(503, message, code="store_unavailable", headers={"retry-after": "1"})


def engine_unavailable() -> GatewayError:
    return GatewayError(503, "The model is not responding. Try again shortly.", code="engine_unavailable")


def key_revoked() -> GatewayError:
    message = "The API key was revoked before the reply was complete."
    return GatewayError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


def forbidden(message: str, param: str | None = None) -> GatewayError:
    return GatewayError(403, message, param=param, code="insufficient_permissions")


def tenant_suspended() -> GatewayError:
    message = "This account is suspended or closed. Contact the operator of this service."
    return GatewayError(403, message, code="tenant_suspended")


def shutting_down() -> GatewayError:
    return GatewayError(503, "The server is shutting down. Try again.", code="shutting_down", retry_after_ms=100)


def shorten(text: str) -> str:
    """Cuts a caller's own text to a length that fits in a message."""
    return text if len(text) <= _MAX_QUOTED_CHARS else text[:_MAX_QUOTED_CHARS] + "..."


def one_of(values: Iterable[object]) -> str:
    """Lists valid values for a message: `a, b or c`."""
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last
