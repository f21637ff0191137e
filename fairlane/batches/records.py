"""OpenAI's File and Batch objects, which are stored as the API returns them. Times are Unix seconds."""

import hashlib
import re
import secrets
import time
from typing import Literal

from msgspec import Struct, field

Status = Literal["validating", "in_progress", "finalizing", "cancelling", "completed", "failed", "expired", "cancelled"]
Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank"]

FILE_PREFIX, BATCH_PREFIX = "file-", "batch_"
COMPLETION_WINDOW_S = 24 * 3600


def new_id(prefix: str) -> str:
    """Ids sort in the order in which they were created."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def line_request_id(batch_id: str, number: int) -> str:
    """The same at every try of a line, so that the ledger knows whether the line has been billed."""
    return f"req_{hashlib.sha256(f'{batch_id}/{number}'.encode()).hexdigest()[:32]}"


def is_id(text: str, prefix: str) -> bool:
    """A client's text must pass this check before it becomes part of a path."""
    return bool(re.fullmatch(prefix + "[0-9a-f]{32}", text))


class File(Struct, tag_field="object", tag="file"):
    id: str
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: str = "processed"


class BatchError(Struct):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class BatchErrors(Struct, tag_field="object", tag="list"):
    data: list[BatchError]


class RequestCounts(Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class Batch(Struct, tag_field="object", tag="batch", omit_defaults=True):
    id: str
    endpoint: Endpoint
    model: str
    input_file_id: str
    completion_window: str
    status: Status
    created_at: int
    expires_at: int
    request_counts: RequestCounts
    metadata: dict[str, str] | None
    usage: dict[str, int | dict[str, int]] | None = None
    errors: BatchErrors | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None

    @property
    def ended_at(self) -> int | None:
        return self.completed_at or self.failed_at or self.expired_at or self.cancelled_at

    def set_status(self, status: Status) -> None:
        self.status = status
        setattr(self, f"{status}_at", int(time.time()))


class BatchJob(Struct):
    """A batch, with the fields that the API does not show."""

    batch: Batch
    key_id: str
    output_lifetime_s: int
    result_ids: list[str] = field(default_factory=list)  # chosen before the files are written, so a retry reuses them
    unanswered_bytes: int = 0  # the most that the error file takes if no request is answered; 0 if not measured
    base_model: str = ""  # if the batch's model is an adapter
