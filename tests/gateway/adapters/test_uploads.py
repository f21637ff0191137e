"""What an upload must be, and that one which fails leaves nothing."""

import pytest

from fairlane.batches import space
from tests.support import wait_until
from tests.support.peft_files import FORM_HEADERS, SMALL_TARGETS, adapters_key, form, marked_adapter, upload

FILES = marked_adapter()


def stored_files(live):
    paths = (path for folder in ("incoming", "tenants") for path in (live.folder / "files" / folder).rglob("*"))
    return [path for path in paths if path.is_file() and path.name != "usage"]


def refusal(reply):
    return reply.status, reply.json["error"]["code"], reply.json["error"]["param"]


def test_a_bad_upload_is_refused_with_its_cause_and_leaves_nothing(start):
    live = start(max_lora_rank=8)
    live.admin("PUT", "/aliases/chat", {"targets": [{"model": "test-model"}]})
    good = {"name": "a", "model": "test-model", **FILES._asdict()}
    names = ("../x", "a/b", ".", ".a", "-a", "a b", "a\n", "a\0", "naïve", "ａ", "*", "a" * 97)
    for changes, expected in [
        *(({"name": name}, (400, "invalid_value", "name")) for name in names),
        *(({name: None}, (400, "missing_required_parameter", name)) for name in good),
        ({"name": "test-model"}, (409, "model_exists", "name")),
        ({"name": "chat"}, (409, "model_exists", "name")),
        ({"model": "unknown"}, (404, "model_not_found", "model")),
        ({"model": "chat"}, (400, "unsupported_model", "model")),
        ({"colour": "red"}, (400, "unsupported_parameter", "colour")),
        ({"config": FILES.weights, "weights": FILES.config}, (400, "invalid_adapter", "config")),
        ({"config": b" " * 300_000}, (400, "invalid_value", "config")),
        ({"config": FILES.with_options(use_dora=True).config}, (400, "unsupported_adapter", "config")),
        ({"config": FILES.with_options(**{"\ud800": 1}).config}, (400, "unsupported_adapter", "config")),
        (marked_adapter(rank=9)._asdict(), (400, "unsupported_adapter", "config")),
        ({"weights": b""}, (400, "invalid_value", "weights")),
        (marked_adapter(float("nan"))._asdict(), (400, "invalid_adapter", "weights")),
    ]:
        body = form(**{name: value for name, value in (good | changes).items() if value is not None})
        assert refusal(live.call("POST", "/v1/adapters", body, headers=FORM_HEADERS)) == expected, changes
    assert refusal(live.call("POST", "/v1/adapters", form(**good)[:-10], headers=FORM_HEADERS))[1] == "invalid_form"
    assert "adapter_model.safetensors as weights" in live.call("POST", "/v1/adapters", {"name": "a"}).text
    assert stored_files(live) == []


def test_swapped_files_are_told_which_goes_where(live):
    body = form(name="a", model="test-model", config=bytes(300_000), weights=FILES.config)
    reply = live.call("POST", "/v1/adapters", body, headers=FORM_HEADERS)
    assert "adapter_config.json as config, and adapter_model.safetensors as weights" in reply.text


def test_the_parts_may_come_in_any_order_and_the_config_as_text(live):
    body = form(weights=FILES.weights, config=FILES.config.decode(), model="test-model", name="ft:v1.2_a-B")
    assert live.call("POST", "/v1/adapters", body, headers=FORM_HEADERS).json["name"] == "ft:v1.2_a-B"


def test_a_model_that_takes_no_adapters_says_so(start):
    reply = upload(start(adapter_targets={}), "a", FILES)
    assert refusal(reply) == (400, "unsupported_model", "model")
    assert "takes no adapters" in reply.text


def test_a_hidden_model_cannot_be_adapted_and_its_name_is_free(start, mark_of):
    live = start(more_models=["hidden"])
    key = adapters_key(live, "limited", models=["test-model"])
    assert live.post("/v1/completions", model="hidden", key=key).status == 404
    assert refusal(upload(live, "a", FILES, key=key, model="hidden")) == (404, "model_not_found", "model")
    assert upload(live, "hidden", marked_adapter(7), key=key).status == 200
    assert mark_of(live, "hidden", key=key) == 7
    assert mark_of(live, "hidden") is None


def test_the_size_and_the_number_of_adapters_are_bounded(start):
    live = start(max_adapter_size=len(FILES.weights), max_tenant_adapters=2)
    assert refusal(upload(live, "a", marked_adapter(rank=5)))[:2] == (413, "file_too_large")
    assert [upload(live, name, FILES).status for name in "aba"] == [200, 200, 200]
    assert refusal(upload(live, "c", FILES))[:2] == (400, "adapter_limit_exceeded")
    assert upload(live, "c", FILES, key=adapters_key(live, "other")).status == 200
    live.call("DELETE", "/v1/adapters/a")
    assert upload(live, "c", FILES).status == 200


def test_an_adapter_needs_its_size_in_the_file_space_once_and_gives_it_back(start):
    targets = dict.fromkeys(SMALL_TARGETS, (2000, 2000))
    files = marked_adapter(targets=targets)
    live = start(max_tenant_file_space=len(files.weights) + 4096, adapter_targets=targets)
    assert upload(live, "a", files).status == 200
    assert refusal(upload(live, "b", files))[:2] == (400, "file_space_exceeded")
    live.call("DELETE", "/v1/adapters/a")
    assert upload(live, "b", files).status == 200


def test_a_full_disk_refuses_the_upload_and_keeps_the_adapter_that_it_would_replace(live, monkeypatch, mark_of):
    upload(live, "a", marked_adapter(1))
    before = stored_files(live)
    monkeypatch.setattr(space, "spare_bytes", lambda root: 0 if len(stored_files(live)) > len(before) else 1 << 30)
    assert refusal(upload(live, "a", marked_adapter(2)))[:2] == (507, "insufficient_storage")
    assert stored_files(live) == before
    assert mark_of(live, "a") == 1


@pytest.mark.parametrize("declared_bytes", [1 << 20, 3 << 30])
def test_an_upload_that_is_dropped_or_declares_too_much_leaves_nothing(live, declared_bytes):
    head = f"POST /v1/adapters HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {live.key}\r\n"
    head += f"content-type: {FORM_HEADERS['content-type']}\r\ncontent-length: {declared_bytes}\r\n\r\n"
    with live.connect(head.encode()) as connection:
        if declared_bytes > 2 << 30:
            assert b" 413 " in connection.recv(100)
        else:
            connection.sendall(form(weights=bytes(600_000))[:-100])
            wait_until(lambda: stored_files(live))
    wait_until(lambda: not stored_files(live))
