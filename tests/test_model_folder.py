import json
import logging

import pytest
from huggingface_hub import constants

from fairlane.errors import StartupError
from fairlane.model_folder import commit_of, find_config, find_model, weight_files
from tests.support.hub import REPOSITORY, serving_hub

MIRRORS_ABSENCE = (404, {})


def model_files(version):
    names = ("config.json", "tokenizer.json", "chat_template.jinja", "added_tokens.json", "model.safetensors")
    return {name: json.dumps({"version": version, "name": name}) for name in names}


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub() as hub:
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield hub


@pytest.mark.parametrize("serves_commits", [True, False])
@pytest.mark.parametrize("absence", [(404, {"x-error-code": "EntryNotFound"}), MIRRORS_ABSENCE, (403, {})], ids=str)
def test_a_model_downloads_from_a_hub_that_lists_nothing(hub, absence, serves_commits):
    hub.absence, hub.serves_commits = absence, serves_commits
    commit = hub.publish(model_files(1) | {"pytorch_model.bin": "unwanted"})
    folder = find_model(REPOSITORY, weights=True)
    assert files_in(folder) == model_files(1)
    assert commit_of(REPOSITORY, folder) == commit


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "own.safetensors.index.json"])
def test_shards_are_those_that_the_index_names(hub, index):
    shards = {"part-1.safetensors": "1", "more/part-2.safetensors": "2"}
    files = shards | {
        "config.json": json.dumps({"transformers_weights": index} if index.startswith("own") else {}),
        index: json.dumps({"weight_map": dict(zip("ab", shards, strict=True))}),
    }
    hub.publish(files | {"model-stale.safetensors": "unwanted"})
    folder = find_model(REPOSITORY, weights=True)
    assert files_in(folder) == files
    assert {path.read_text() for path in weight_files(folder)} == {"1", "2"}


def test_only_what_is_asked_for_is_downloaded(hub):
    hub.publish(model_files(1))
    assert list(files_in(find_config(REPOSITORY))) == ["config.json"]
    assert files_in(find_model(REPOSITORY, weights=False)).keys() == model_files(1).keys() - {"model.safetensors"}


def test_files_that_a_cache_lacks_come_from_its_own_commit_after_the_repository_has_changed(hub):
    hub.publish(model_files(1))
    find_config(REPOSITORY)
    hub.publish(model_files(2))
    assert files_in(find_model(REPOSITORY, weights=True)) == model_files(1)


def test_a_partly_cached_commit_that_is_gone_is_replaced_by_the_newest(hub):
    old = hub.publish(model_files(1))
    find_model(REPOSITORY, weights=False)
    hub.publish(model_files(2))
    del hub.commits[old]
    assert files_in(find_model(REPOSITORY, weights=True)) == model_files(2)


def test_a_fully_cached_model_is_kept_though_its_commit_is_gone(hub):
    hub.absence = MIRRORS_ABSENCE
    old = hub.publish(model_files(1))
    find_model(REPOSITORY, weights=True)
    hub.publish(model_files(2))
    del hub.commits[old]
    assert files_in(find_model(REPOSITORY, weights=True)) == model_files(1)


def test_a_branch_that_moves_during_the_download_does_not_mix_commits(hub):
    hub.serves_commits = False
    hub.publish(model_files(1))
    hub.before_answer = lambda name: name == "model.safetensors" and hub.publish(model_files(2))
    assert files_in(find_model(REPOSITORY, weights=True)) == model_files(2)


def test_a_revision_is_a_branch_or_a_commit(hub):
    first = hub.publish(model_files(1))
    hub.publish(model_files(2))
    hub.publish(model_files(3), "next")
    for revision, version in ((first, 1), (None, 2), ("next", 3)):
        assert files_in(find_model(REPOSITORY, revision, weights=True)) == model_files(version)
    with pytest.raises(StartupError, match=r"at --revision nope: .*404"):
        find_model(REPOSITORY, "nope", weights=True)


def test_a_branch_that_is_named_is_followed_while_the_hub_answers(hub):
    for version in (1, 2):
        hub.publish(model_files(version))
        assert files_in(find_model(REPOSITORY, "main", weights=True)) == model_files(version)
    hub.stop()
    assert files_in(find_model(REPOSITORY, "main", weights=True)) == model_files(2)


def test_a_forbidden_file_is_named_in_a_warning(hub, caplog):
    hub.publish(model_files(1))
    hub.statuses["chat_template.jinja"] = 403
    find_model(REPOSITORY, weights=False)
    assert "403 for chat_template.jinja" in caplog.text


def test_a_second_start_asks_a_real_hub_nothing(hub):
    hub.publish(model_files(1))
    folder = find_model(REPOSITORY, weights=True)
    hub.requests.clear()
    assert find_model(REPOSITORY, weights=True) == folder
    assert hub.requests == []


def test_a_cached_model_starts_with_no_hub_and_says_what_was_not_checked(hub, caplog):
    hub.absence = MIRRORS_ABSENCE
    hub.publish(model_files(1))
    folder = find_model(REPOSITORY, weights=True)
    hub.stop()
    with caplog.at_level(logging.INFO, "fairlane"):
        assert find_model(REPOSITORY, weights=True) == folder
    assert "could not check the hub for generation_config.json" in caplog.text


def test_weights_that_are_not_cached_need_the_hub(hub):
    hub.publish(model_files(1))
    find_model(REPOSITORY, weights=False)
    hub.stop()
    with pytest.raises(StartupError, match=r"could not be downloaded.*refused"):
        find_model(REPOSITORY, weights=True)


def test_a_chat_template_that_fails_to_download_is_not_treated_as_absent(hub):
    hub.publish(model_files(1))
    hub.statuses["chat_template.jinja"] = 400
    with pytest.raises(StartupError, match=r"400.*chat_template\.jinja"):
        find_model(REPOSITORY, weights=True)
    hub.statuses.clear()
    assert files_in(find_model(REPOSITORY, weights=True)) == model_files(1)


@pytest.mark.parametrize(
    ("files", "revision", "cause"),
    [
        (["config.json"], "main", "--revision is for a hub name"),
        (["model.gguf"], None, "has no config.json; give a folder"),
        (["checkpoint-5/config.json"], None, "did you mean .*checkpoint-5"),
        (["snapshots/abc/config.json"], None, "did you mean .*snapshots/abc"),
        (
            ["config.json", "adapter_config.json", "adapter_model.safetensors"],
            None,
            "PEFT adapter.*/v1/adapters.*merge",
        ),
    ],
)
def test_a_folder_that_cannot_be_served_is_refused_with_the_cause(tmp_path, files, revision, cause):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(StartupError, match=cause):
        find_model(str(tmp_path), revision, weights=True)
