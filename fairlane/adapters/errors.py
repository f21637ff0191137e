"""Why an adapter is refused."""

from typing import Literal

_MAX_QUOTED_CHARS = 120

Part = Literal["config", "weights"]


class BadAdapter(Exception):
    """The message is for the tenant, and `part` is the file that is at fault."""

    code = "invalid_adapter"

    def __init__(self, part: Part, message: str) -> None:
        super().__init__(message)
        self.part = part


class UnsupportedAdapter(BadAdapter):
    """PEFT would apply it, and we do not."""

    code = "unsupported_adapter"


def quoted(text: str) -> str:
    """A tenant's own text, at a length that fits in a message."""
    return repr(text if len(text) <= _MAX_QUOTED_CHARS else text[:_MAX_QUOTED_CHARS] + "...")
