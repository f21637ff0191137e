"""`fairlane models`, `aliases` and `adapters`."""

import threading

import pytest

from tests.support import wait_until
from tests.support.catalogue import statuses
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


def test_an_unload_of_a_model_that_is_loading_waits_until_it_has_gone(live, fairlane):
    with live.loader.held():
        fairlane("models", "load", "new", "--no-wait")
        threading.Timer(0.5, live.loader.gate.set).start()
        assert fairlane.json("models", "unload", "new") == {"name": "new", "status": "unloaded"}
        assert "new" not in statuses(live)


def test_an_unload_says_which_aliases_still_name_the_model(fairlane):
    fairlane("aliases", "set", "canary", "test-model", "large")
    fairlane("aliases", "set", "plain", "test-model")
    fairlane("aliases", "set", "shadowed", "test-model", "--shadow", "large")
    fairlane("models", "unload", "large")
    assert "These aliases still name 'large': 'canary', 'shadowed'." in fairlane.notes
    fairlane("models", "load", "new")
    fairlane("models", "unload", "new")
    assert fairlane.notes == ""


def test_only_a_price_for_a_name_that_the_server_lacks_is_said_not_to_apply(live, fairlane):
    def notes(model):
        fairlane("prices", "set", "--model", model, "--input", 1, "--output", 2, "--cached", 1)
        return fairlane.notes

    fairlane("aliases", "set", "chat", "large")
    with live.loader.held():
        fairlane("models", "load", "new", "--no-wait")
        assert [notes(name) for name in ("test-model", "large", "new", "chat", "*")] == [""] * 5
        assert notes("typo") == (
            "'typo' is no model or alias of this server, so the price does not apply yet. "
            "The server has 'test-model', 'large', 'new', 'chat'.\n"
        )


def test_a_model_with_no_price_is_noted_if_the_server_has_prices(fairlane):
    def unpriced(*arguments):
        fairlane(*arguments)
        return [line.split("'")[1] for line in fairlane.notes.splitlines() if "prepaid tenants are refused" in line]

    def set_price(model):
        fairlane("prices", "set", "--model", model, "--input", 1, "--output", 2)

    canary = ("aliases", "set", "chat", "test-model=95", "large=5")
    assert unpriced(*canary) == []
    set_price("test-model")
    assert unpriced(*canary) == ["large"]
    assert unpriced("models", "load", "new") == ["new"]
    set_price("chat")
    assert unpriced(*canary) == []
    set_price("*")
    assert unpriced("models", "load", "newer") == []


def test_a_name_in_models_that_the_server_lacks_is_noted(fairlane):
    fairlane("aliases", "set", "chat", "large")
    fairlane("tenants", "create", "first")
    key_id = fairlane.json("keys", "create", "first")["id"]
    for command in [
        ("tenants", "create", "acme"),
        ("tenants", "update", "acme"),
        ("plans", "create", "basic"),
        ("plans", "update", "basic"),
        ("keys", "create", "first"),
        ("keys", "update", "first", key_id),
    ]:
        assert "smal" in fairlane.json(*command, "--models", "large,chat,smal")["models"]
        (note,) = fairlane.notes.splitlines()
        assert note.startswith("'smal' is no model or alias of this server")
        assert ("adapter" in note) == (command[0] == "keys")
    fairlane("tenants", "update", "acme", "--models", "none")
    assert fairlane.notes == ""
