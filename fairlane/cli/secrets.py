"""Keys that come only from environment variables."""

import os

from fairlane.errors import StartupError

_MIN_KEY_CHARS = 16


def read_secret(variable: str) -> str | None:
    secret = os.environ.get(variable, "").strip()
    if 0 < len(secret) < _MIN_KEY_CHARS:
        raise StartupError(
            f"{variable} is shorter than {_MIN_KEY_CHARS} characters, so it could be guessed; "
            "set it to a random text, such as the output of `openssl rand -hex 32`"
        )
    return secret or None
