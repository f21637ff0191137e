"""`fairlane models`, `aliases` and `adapters`."""

import pytest

from tests.support import wait_until
from tests.support.live import CHAT
from tests.support.peft_files import SMALL_TARGETS, adapters_key, marked_adapter, upload


@pytest.fixture
def live(start):
    return start(adapter_targets=SMALL_TARGETS, more_models=["large"])


@pytest.mark.parametrize("name", ["org/new", "/models/new"])
def test_a_model_is_loaded_and_unloaded_by_the_time_each_command_ends(live, fairlane, name):
    loaded = fairlane.json("models", "load", name, "--max-model-len", "1,000")
    assert (loaded["status"], loaded["max_model_len"]) == ("ready", 1000)
    assert live.post(CHAT, model=name).status == 200
    assert fairlane.json("models", "unload", name) == {"name": name, "status": "unloaded"}
    assert [each["name"] for each in fairlane.json("models", "list")["data"]] == ["test-model", "large"]


def test_a_load_that_fails_says_why_and_one_need_not_be_waited_for(live, fairlane):
    assert "new was not loaded: there is no such model" in fairlane(
        "models", "load", "missing", "--name", "new", fails=True
    )
    assert "quantization" in fairlane("models", "load", "any", "--quantization", "int3", fails=True)
    live.loader.gate.clear()
    try:
        assert fairlane.json("models", "load", "any", "--no-wait")["status"] == "loading"
    finally:
        live.loader.gate.set()


def test_an_alias_is_set_reported_on_and_deleted(live, fairlane):
    alias = fairlane.json("aliases", "set", "org/chat", "test-model=95%", "large=0.5", "--shadow", "large")
    assert alias["targets"] == [{"model": "test-model", "weight": 95}, {"model": "large", "weight": 0.5}]
    live.post(CHAT, model="org/chat")
    wait_until(lambda: fairlane.json("aliases", "show", "org/chat")["shadow_report"]["agreement"] == 1)

    shadow = ("--shadow", "large", "--shadow-share", "7%")
    fairlane("aliases", "set", "org/chat", "test-model=1@-2,000", "large=1@2001-", *shadow)
    (alias,) = fairlane.json("aliases", "list")["data"]
    assert alias["shadow"] == {"model": "large", "share": 0.07}
    assert alias["targets"] == [
        {"model": "test-model", "weight": 1, "max_prompt_tokens": 2000},
        {"model": "large", "weight": 1, "min_prompt_tokens": 2001},
    ]
    assert fairlane.json("aliases", "delete", "org/chat")["deleted"]


def test_a_mistake_in_an_alias_is_explained(fairlane):
    for arguments, message in [
        (["large=most"], "is not a number"),
        (["large=0,5"], "is ambiguous"),
        (["large=1@2000"], "not a range of prompt tokens"),
        (["unknown"], "must be a loaded model"),
        (["large", "--shadow-share", "0.1"], "needs --shadow"),
        (["large", "--shadow", "large", "--shadow-share", "10"], "from 0% to 100%"),
    ]:
        assert message in fairlane("aliases", "set", "chat", *arguments, fails=True)


def test_every_page_of_a_tenants_adapters_is_listed_and_one_is_deleted(live, fairlane):
    key = adapters_key(live, "acme")
    names = [f"a{number:03}" for number in range(102)]
    files = marked_adapter()
    for name in names:
        upload(live, name, files, key=key)
    assert fairlane.json("adapters", "delete", "acme", names.pop(7))["deleted"]
    assert [each["name"] for each in fairlane.lines("adapters", "list", "acme")] == names
    assert "no adapter 'a007'" in fairlane("adapters", "delete", "acme", "a007", fails=True)
