"""What a client says of its own request: for which user it is, its own id for it, and whether it is a retry."""

import hashlib
from collections import OrderedDict

from starlette.requests import Request

from fairlane.gateway.http.middleware import stats_of
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.tenancy.reports import OLDER_REQUESTS

MAX_LABEL_CHARS = 256
MAX_LINKED_RETRIES = 10

_KEPT_FIRST_TRIES = 20_000
_DIGEST_CHARS = 16


def as_label(text: str) -> str:
    """Fit to be stored: printable and short. Texts that differ stay different, also from a report's own row."""
    if len(text) <= MAX_LABEL_CHARS and text.isprintable() and text != OLDER_REQUESTS:
        return text
    start = "".join(char if char.isprintable() else "?" for char in text[: MAX_LABEL_CHARS - _DIGEST_CHARS - 1])
    return f"{start}#{hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_CHARS]}"


def note_client_ids(request: Request) -> None:
    """OpenAI's and Anthropic's SDKs count their tries in a header."""
    stats = stats_of(request)
    headers = request.headers
    stats.client_request_id = as_label(headers.get("x-client-request-id") or headers.get("x-request-id", "")) or None
    tries = headers.get("x-stainless-retry-count", "")
    stats.retry_count = int(tries) if tries.isascii() and tries.isdigit() and len(tries) < 6 else None


def retry_ids(first_request_id: str) -> list[str]:
    """They follow from the first try's id, so that a look-up of any try finds the others."""
    texts = (f"{first_request_id}/{number}" for number in range(MAX_LINKED_RETRIES))
    return [f"req_{hashlib.sha256(text.encode()).hexdigest()[:32]}" for text in texts]


class Retries:
    """Links a retry to the latest first try that this replica has seen with the same key and body."""

    def __init__(self) -> None:
        self._first_tries: OrderedDict[int, tuple[str, int]] = OrderedDict()  # with the number of its retries

    def link(self, stats: RequestStats, fingerprint: str) -> None:
        name = hash((stats.key_id, fingerprint))
        if not stats.retry_count:
            self._first_tries[name] = (stats.request_id, 0)
            self._first_tries.move_to_end(name)
            if len(self._first_tries) > _KEPT_FIRST_TRIES:
                self._first_tries.popitem(last=False)
        elif found := self._first_tries.get(name):
            stats.retry_of, retries = found
            if retries < MAX_LINKED_RETRIES:
                stats.request_id = retry_ids(stats.retry_of)[retries]
                self._first_tries[name] = (stats.retry_of, retries + 1)
