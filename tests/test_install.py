"""What is committed installs, as a wheel and from a git URL, and serves outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.live import CHAT
from tests.support.process import server_process

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves(tmp_path, source):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    pip, package = [tmp_path / "venv/bin/pip", "--quiet"], f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, package], check=True)
        (package,) = tmp_path.glob("fairlane-*.whl")
    subprocess.run([*pip, "install", "--constraint", ROOT / "constraints.txt", package], check=True)
    with server_process(tmp_path, command=[tmp_path / "venv/bin/fairlane"]) as server:
        assert server.post(CHAT, max_tokens=4, min_tokens=4).json["usage"]["completion_tokens"] == 4
