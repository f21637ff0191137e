"""Sends a webhook's messages, signed as https://www.standardwebhooks.com describes, and says when to try again."""

import asyncio
import base64
import hmac
import time

import httpx2
from msgspec.structs import replace

from fairlane import __version__
from fairlane.proxies import proxy_for
from fairlane.tenancy.records import Message
from fairlane.tenancy.webhooks import SECRET_PREFIX, Webhook

TIMEOUT_S = 15.0
RETRY_DELAYS_S = (2, 5, 30, 120, 600, 1800, 7200, 18_000, 36_000, 86_400, 86_400)  # about three days


def new_client(url: str) -> httpx2.AsyncClient:
    """It blocks, to load certificates and to look up the host."""
    transport = httpx2.AsyncHTTPTransport(proxy=proxy_for(url))
    return httpx2.AsyncClient(transport=transport, timeout=None, headers={"user-agent": f"Fairlane/{__version__}"})


def signed_headers(secret: str, message: Message, now: int) -> dict[str, str]:
    key = base64.b64decode(secret.removeprefix(SECRET_PREFIX))
    signature = hmac.digest(key, f"{message.id}.{now}.{message.body}".encode(), "sha256")
    return {
        "content-type": "application/json",
        "webhook-id": message.id,
        "webhook-timestamp": str(now),
        "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
    }


async def attempt(client: httpx2.AsyncClient, webhook: Webhook, message: Message) -> Message:
    """The message as it is afterwards. The reply's body is never read, and a redirect is a failure."""
    headers = signed_headers(webhook.secret, message, int(time.time()))
    delivered = False
    try:
        async with (
            asyncio.timeout(TIMEOUT_S),
            client.stream("POST", webhook.url, content=message.body, headers=headers) as response,
        ):
            delivered = response.is_success
            result = f"HTTP {response.status_code}"
    except TimeoutError:
        result = f"No reply within {TIMEOUT_S:g} s"
    except (httpx2.HTTPError, OSError, ValueError) as error:  # the last for a host name that cannot be encoded
        result = f"No reply: {str(error) or type(error).__name__}"[:200]
    has_ended = delivered or message.attempts >= len(RETRY_DELAYS_S)
    due_ms = None if has_ended else int(1000 * (time.time() + RETRY_DELAYS_S[message.attempts]))
    return replace(message, due_ms=due_ms, attempts=message.attempts + 1, delivered=delivered, last_result=result)
