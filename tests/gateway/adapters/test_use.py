"""An adapter's life on a server, with a scripted model. tests/end_to_end/test_adapters.py has real ones."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from fairlane.batches.folder import BatchFolder
from tests.support import batches, wait_until
from tests.support.data_folders import fairlane
from tests.support.live import CHAT, HELLO, TEXT
from tests.support.peft_files import SMALL_TARGETS, adapters_key, marked_adapter, upload

FILES = marked_adapter()


def names(live, path="/v1/adapters", key=None):
    return [each["id"] for each in live.call("GET", path, key=key).json["data"]]


def weights_files(live):
    return list(live.folder.rglob("*.safetensors"))


def error_of(reply):
    return reply.status, reply.json["error"]["code"]


def load(live, name):
    assert live.admin("POST", "/models", {"model": name}).status == 202
    wait_until(lambda: live.admin("GET", f"/models/{name}").json["status"] == "ready")


def unload(live, name):
    live.admin("DELETE", f"/models/{name}")
    wait_until(lambda: live.admin("GET", f"/models/{name}").status == 404)


def test_an_adapter_serves_every_api_and_is_billed_as_its_base_model(live, given_adapters):
    live.admin("PUT", "/prices", {"test-model": {"default": {"input": "2", "output": "10"}}})
    created = upload(live, "support", FILES).json
    assert created.items() >= {"name": "support", "model": "test-model", "rank": 4, "status": "ready"}.items()
    assert live.call("GET", "/v1/adapters/support").json == created
    assert live.call("GET", "/v1/models/support").json["parent"] == "test-model"
    for path, body in [
        (TEXT, {"prompt": "Hello"}),
        (CHAT, {"messages": HELLO}),
        ("/v1/responses", {"input": "Hello"}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 20}),
    ]:
        assert live.call("POST", path, {"model": "support", **body}).json["model"] == "support"
    with live.sdk() as sdk:
        batch = batches.ended(sdk, batches.submit(sdk, [batches.line(1, "support")]))
        assert batches.read(sdk, batch.output_file_id)[0]["response"]["body"]["model"] == "support"
    assert [adapter.rank for adapter in given_adapters] == [4] * 5
    records = live.records()
    assert [(record["model"], record["adapter"]) for record in records] == [("test-model", "support")] * 5
    assert {record["output_price"] for record in records} == {"10"}


def test_an_adapter_is_private_to_its_tenant(live, mark_of, given_adapters):
    other = adapters_key(live, "other")
    upload(live, "a", marked_adapter(1))
    assert names(live, "/v1/models") == ["test-model", "a"]
    assert names(live, "/v1/models", other) == ["test-model"]
    assert names(live, key=other) == []
    assert live.post(TEXT, model="a", key=other).status == 404
    assert [live.call(method, "/v1/adapters/a", key=other).status for method in ("GET", "DELETE")] == [404, 404]
    upload(live, "a", marked_adapter(1), key=other)
    assert (mark_of(live, "a"), mark_of(live, "a", key=other)) == (1, 1)
    assert given_adapters[0].content_hash != given_adapters[1].content_hash


def test_managing_needs_the_scope_and_using_does_not(live, mark_of):
    upload(live, "a", FILES)
    key = live.admin("POST", "/tenants/acme/keys", {"scopes": ["inference", "usage"]}).json["key"]
    replies = [upload(live, "b", FILES, key=key), live.call("GET", "/v1/adapters", key=key)]
    replies += [live.call(method, "/v1/adapters/a", key=key) for method in ("GET", "DELETE")]
    assert {error_of(reply) for reply in replies} == {(403, "insufficient_permissions")}
    assert mark_of(live, "a", key=key) == 1


def test_a_name_that_no_adapter_can_have_is_not_found(start, redis_url):
    upload(live := start(), "a", FILES)
    for name in ("..%2Fusage", "%2E%2E", "%00", "%C3%AF", "%ED%A0%80", "a" * 400):
        assert [live.call(method, f"/v1/adapters/{name}").status for method in ("GET", "DELETE")] == [404, 404]
        assert live.call("GET", f"/v1/models/{name}").status == 404


def test_the_list_is_paged_by_name_and_an_admin_can_list_and_delete(live):
    for name in "cadb":
        upload(live, name, FILES)
    first = live.call("GET", "/v1/adapters?limit=2").json
    assert ([each["name"] for each in first["data"]], first["has_more"]) == (["a", "b"], True)
    viewer = live.admin("POST", "/keys", {"name": "viewer", "role": "viewer"}).json["key"]
    assert live.call("DELETE", "/admin/tenants/acme/adapters/b", key=viewer).status == 403
    assert live.admin("DELETE", "/tenants/acme/adapters/b").json["deleted"]
    second = live.call("GET", f"/v1/adapters?limit=2&after={first['last_id']}").json
    assert ([each["name"] for each in second["data"]], second["has_more"]) == (["c", "d"], False)
    assert names(live, "/admin/tenants/acme/adapters", viewer) == ["a", "c", "d"]
    assert live.admin("GET", "/tenants/nobody/adapters").status == 404
    entries = live.admin("GET", "/audit?order=desc").json["data"]
    changes = [
        (each["action"], each["actor"], each["details"]["name"]) for each in entries if "adapter" in each["action"]
    ]
    assert changes[:2] == [("adapter.delete", "admin", "b"), ("adapter.upload", "tenant acme", "b")]


@pytest.mark.parametrize("change", ["replace", "delete"])
def test_a_running_request_keeps_the_weights_that_it_began_with(live, given_adapters, mark_of, change):
    upload(live, "a", marked_adapter(1))
    live.runner.hold()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(live.post, TEXT, model="a")
        held = wait_until(lambda: given_adapters)[0]
        reply = upload(live, "a", marked_adapter(2)) if change == "replace" else live.call("DELETE", "/v1/adapters/a")
        is_kept = held.path.exists()
        live.runner.let_go()
        assert (reply.status, running.result().status, is_kept) == (200, 200, True)
    if change == "replace":
        assert mark_of(live, "a") == 2
        assert given_adapters[-1].content_hash != held.content_hash
    else:
        assert error_of(live.post(TEXT, model="a")) == (404, "model_not_found")
    upload(live, "b", FILES)
    assert not held.path.exists()


def test_deleting_an_adapter_or_its_tenant_erases_its_weights(live, mark_of):
    for name in "ab":
        upload(live, name, FILES)
        mark_of(live, name)
    live.call("DELETE", "/v1/adapters/a")
    assert len(weights_files(live)) == 1
    live.admin("DELETE", "/tenants/acme")
    assert weights_files(live) == []


def test_an_adapter_wins_over_a_model_that_later_takes_its_name(live, mark_of):
    upload(live, "later", marked_adapter(1))
    load(live, "later")
    assert mark_of(live, "later") == 1
    assert mark_of(live, "later", key=live.new_tenant("other")) is None
    assert upload(live, "later", marked_adapter(2)).status == 200
    assert mark_of(live, "later") == 2
    live.call("DELETE", "/v1/adapters/later")
    assert mark_of(live, "later") is None


def test_a_request_for_a_plain_model_does_not_touch_the_files(live, monkeypatch):
    upload(live, "a", FILES)
    monkeypatch.delattr(BatchFolder, "adapters")
    assert live.post(TEXT).status == 200
    assert live.post(TEXT, model="a").status == 500


def test_an_adapter_waits_for_its_base_model_and_runs_only_on_one_that_it_fits(live, mark_of):
    def status():
        document = live.call("GET", "/v1/adapters/a").json
        return document["status"], document["status_details"]

    load(live, "base")
    upload(live, "a", FILES, model="base")
    unload(live, "base")
    assert live.post(TEXT, model="a").status == 404
    assert names(live, "/v1/models") == ["test-model"]
    assert status() == ("unavailable", "Its base model is not loaded.")

    live.loader.adapter_targets = dict.fromkeys(SMALL_TARGETS, (12, 21))
    load(live, "base")
    assert error_of(live.post(TEXT, model="a")) == (409, "adapter_incompatible")
    assert "does not fit" in status()[1]

    unload(live, "base")
    live.loader.adapter_targets = SMALL_TARGETS | {"model.layers.0.mlp.up_proj": (1, 1)}
    load(live, "base")
    assert mark_of(live, "a") == 1
    assert status() == ("ready", None)


def test_an_adapter_survives_a_restart_but_not_a_lower_rank_limit(start, mark_of, redis_url):
    upload(live := start(), "a", marked_adapter(3))
    upload(live, "high", marked_adapter(rank=8))
    live.stop()
    live = start(max_lora_rank=4)
    assert mark_of(live, "a") == 3
    reply = live.post(TEXT, model="high")
    assert error_of(reply) == (409, "adapter_incompatible")
    assert "Its rank is 8, and the highest allowed is now 4." in reply.text


@pytest.mark.parametrize("pattern", ["*.safetensors", "adapters/*.json"])
def test_a_damaged_adapter_is_a_503_until_it_is_uploaded_again(live, mark_of, pattern):
    upload(live, "a", FILES)
    next(live.folder.rglob(pattern)).write_bytes(b"cut")
    assert error_of(live.post(TEXT, model="a")) == (503, "adapter_unavailable")
    assert [each["status"] for each in live.call("GET", "/v1/adapters").json["data"]] == ["unavailable"]
    assert live.records() == []
    upload(live, "a", marked_adapter(2))
    assert mark_of(live, "a") == 2


def test_replicas_follow_each_change_at_once_and_one_without_the_folder_says_so(start, redis_server, tmp_path, mark_of):
    first, second, apart = (
        start(tmp_path / name, redis_url=redis_server.url, files_dir=str(tmp_path / files))
        for name, files in (("first", "shared"), ("second", "shared"), ("apart", "own"))
    )
    assert second.post(TEXT, model="a").status == 404
    for mark in (1, 2):
        upload(first, "a", marked_adapter(mark))
        assert mark_of(second, "a") == mark
    assert error_of(apart.post(TEXT, model="a")) == (503, "adapter_unavailable")
    assert error_of(apart.call("GET", "/v1/adapters/a")) == (503, "adapter_unavailable")
    assert apart.post(TEXT, model="b").status == 404
    second.call("DELETE", "/v1/adapters/a")
    assert [each.post(TEXT, model="a").status for each in (first, second, apart)] == [404] * 3


def test_an_adapter_outlives_a_move_to_redis_and_a_restore_into_either_store(start, redis_server, tmp_path, mark_of):
    def check(folder, **settings):
        """The adapter has a model's name, so it is found only if both the store and the files have it."""
        live = start(folder, more_models=["a"], **settings)
        assert mark_of(live, "a") == 5
        live.stop()

    def run(*arguments):
        result = fairlane(*arguments)
        assert result.exit_code == 0, result.output

    data = tmp_path / "data"
    on_redis = ("--data-dir", data, "--redis-url", redis_server.url)
    upload(live := start(data), "a", marked_adapter(5))
    run("backup", tmp_path / "of-sqlite", "--data-dir", data)
    live.stop()
    run("move-to-redis", *on_redis)
    check(data, redis_url=redis_server.url)

    run("backup", tmp_path / "of-redis", *on_redis)
    run("restore", tmp_path / "of-redis", "--data-dir", tmp_path / "new")
    check(tmp_path / "new")

    shutil.rmtree(data)
    other_database = f"{redis_server.url.removesuffix('/0')}/1"
    run("restore", tmp_path / "of-sqlite", "--data-dir", data, "--redis-url", other_database)
    check(data, redis_url=other_database)
