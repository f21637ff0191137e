"""One configuration's part of a comparison."""

from dataclasses import dataclass
from pathlib import Path

from fairlane.compare.records import Answer
from fairlane.config import Settings


@dataclass(frozen=True)
class Job:
    settings: Settings
    source: Path
    lines: int
    scratch: Path
    shares_tokenizer: bool  # without that, there are no distributions to compare
    base: list[Answer] | None = None  # for the candidate

    @property
    def role(self) -> str:
        return "base" if self.base is None else "candidate"
