import json
import stat

import pytest
from click.testing import CliRunner

from fairlane.batches.journal import LineResult
from fairlane.batches.results import output_line
from fairlane.cli import offline_batch
from fairlane.cli.batch import batch
from fairlane.config import Settings
from tests.batches.test_journal import written
from tests.support.batches import line


@pytest.fixture
def run(tmp_path):
    """Runs the command on an input whose only line an interrupted run has finished, so that it loads no model."""
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(line(1))
    partial = offline_batch._journal_path(Settings(model="test-model"), source, output, tmp_path)
    written(partial, LineResult(1, output_line(1, "1", 400, "req", {"error": {"message": "No."}})))
    return lambda *options: CliRunner().invoke(batch, [str(source), "-o", str(output), *options])


def test_existing_results_are_replaced_only_when_that_is_asked_for(run, tmp_path):
    (output := tmp_path / "out.jsonl").write_text("yesterday")
    refused = run()
    assert (refused.exit_code, "--overwrite" in refused.output, output.read_text()) == (1, True, "yesterday")
    run("--overwrite")
    assert json.loads(output.read_text())["custom_id"] == "1"
    assert stat.S_IMODE(output.stat().st_mode) == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_file_that_appears_during_the_run_is_kept_and_so_are_the_results(run, tmp_path, monkeypatch):
    output, write = tmp_path / "out.jsonl", offline_batch._write_output
    with monkeypatch.context() as patch:
        patch.setattr(offline_batch, "_write_output", lambda *given: output.write_text("theirs") and write(*given))
        assert "was created during the run" in str(run().exception)
    assert output.read_text() == "theirs"
    output.unlink()
    assert "1 failed" in run().output


@pytest.fixture
def settings_of(tmp_path, monkeypatch):
    """Runs the command until it would load the model."""

    def stop(settings, resources):
        raise RuntimeError(settings)

    monkeypatch.setattr(offline_batch, "open_gateway", stop)
    (source := tmp_path / "in.jsonl").write_text(line(1))
    arguments = [str(source), "-o", str(tmp_path / "out.jsonl")]
    return lambda *options, env=None: CliRunner().invoke(batch, [*arguments, *options], env=env).exception.args[0]


def test_a_model_gets_its_template_and_parsers_as_in_a_server(settings_of, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    settings = settings_of("--chat-template", str(template), "--tool-call-parser", "hermes")
    assert (settings.chat_template, settings.tool_call_parser) == (str(template), "hermes")


def test_a_replicas_settings_do_not_make_the_command_part_of_its_fleet(settings_of):
    fleet = {
        "FAIRLANE_REDIS_URL": "redis://127.0.0.1:1",
        "FAIRLANE_LEDGER_URL": "postgresql://127.0.0.1:1/ledger",
        "FAIRLANE_ROLE": "decode",
        "FAIRLANE_KV_EVENTS_CONFIG": '{"enable_kv_cache_events": true}',
    }
    settings = settings_of(env=fleet)
    assert (settings.redis_url, settings.ledger_url, settings.kv_events_config) == (None, None, None)
    assert not settings.has_peers
