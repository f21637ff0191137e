"""The adapters' load test, on a real server with tiny random weights."""

import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

from fairlane.bench.scenarios import neighbour
from loadtest import adapters
from tests.support.process import tiny_server_process

pytestmark = pytest.mark.long


def test_both_measurements_run_and_leave_no_adapter_behind(tmp_path, smollm_folder, monkeypatch):
    for name in ("CHAT", "FLOOD"):
        monkeypatch.setattr(adapters, name, replace(adapters.CHAT, requests=6, input_tokens=8, output_tokens=4))
    monkeypatch.setattr(neighbour, "QUIET", replace(neighbour.QUIET, requests=1))
    with tiny_server_process(tmp_path, smollm_folder, "--max-loras", "3") as server:
        given = [
            server.url,
            "--admin-key",
            server.admin_key,
            "--adapters",
            "10",
            "--rounds",
            "1",
            "--shapes",
            str(tmp_path / "model"),
        ]
        speed, flood = (CliRunner().invoke(adapters.main, [test, *given]) for test in ("speed", "flood"))
        assert speed.exit_code == 0, speed.output
        assert flood.exit_code == 0, flood.output
        assert not list(tmp_path.rglob("*.safetensors"))
    assert re.search(r"chat with 10 adapters keeps [\d.]+%", speed.output)
    assert re.search(r"by adapters used: 0: \d+, 2: \d+, .* 10: \d+", flood.output)
    assert "| a flood of adapters |" in flood.output
