"""The folder of results. Nothing in it changes until a run has ended."""

import json
import tempfile
from pathlib import Path
from typing import Final

from fairlane.errors import StartupError
from fairlane.tuning import page, report, settings_file
from fairlane.tuning.findings import Findings

SETTINGS: Final = "settings.toml"


def require_usable(folder: Path, config: Path | None) -> None:
    """A settings file that the tuner did not write, or that it was given, may be a live server's."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        if (earlier := folder / SETTINGS).exists():
            if config and earlier.samefile(config):
                raise StartupError(f"{earlier} is the --config file, and would be replaced; give -o another folder")
            if not earlier.read_bytes().startswith(settings_file.FIRST_LINE.encode()):
                raise StartupError(f"{earlier} is not the tuner's, and would be replaced; give -o another folder")
    except OSError as error:
        raise StartupError(f"cannot write to {folder}: {error.strerror}") from error


def write(folder: Path, findings: Findings) -> None:
    """If no setting meets the SLO, an earlier run's settings stay, as a server may be using them."""
    document = report.document(findings)
    texts = {"report.json": json.dumps(document, indent=2) + "\n", "report.html": page.render(findings, document)}
    if document["settings"]:
        comment = f"One replica held {document['requests_per_second']:.3g} requests a second within the SLO below."
        texts[SETTINGS] = settings_file.render(document["settings"], comment)
    try:
        for name, text in texts.items():
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise StartupError(f"cannot write to {folder}: {error.strerror}") from error
