"""The packages that each part of the check imports, and which of them this Python lacks."""

import re
import sys
import tomllib
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]

ENGINE = (
    *("click", "huggingface-hub", "msgspec", "numpy", "platformdirs", "psutil"),
    *("safetensors", "tokenizers", "torch", "tqdm", "triton"),
)
TESTS = ("pytest", "pytest-timeout", "transformers")
_REQUIREMENTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
SERVER = tuple(re.split("[^a-z0-9-]", requirement)[0] for requirement in _REQUIREMENTS)


def describe_missing(names: Iterable[str]) -> str | None:
    """A message that names the missing packages, each with its pinned version."""
    if not (missing := [name for name in names if not list(distributions(name=name))]):
        return None
    pins = {line.partition("==")[0]: line for line in (ROOT / "constraints.txt").read_text().splitlines()}
    wanted = " ".join(pins.get(name, name) for name in missing)
    return f"{sys.executable} lacks {wanted}; run `make dev`, or install those and what they depend on"
