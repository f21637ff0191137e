"""A key whose `models` is limited manages only the adapters that it may use."""

import pytest

from fairlane.gateway.adapters.upload import AdapterUploads
from tests.support.peft_files import marked_adapter, upload

BASES = {"a": "test-model", "b": "other", "c": "test-model", "d": "other", "e": "test-model", "f": "other"}
NEW = marked_adapter(2)


@pytest.fixture
def live(start):
    live = start(more_models=["other"])
    for name, model in BASES.items():
        assert upload(live, name, marked_adapter(1), model=model).status == 200
    return live


def key_for(live, *models):
    return live.admin("POST", "/tenants/acme/keys", {"models": models}).json["key"]


def page(live, key, query=""):
    listed = live.call("GET", f"/v1/adapters{query}", key=key).json
    return "".join(each["name"] for each in listed["data"]), listed["last_id"], listed["has_more"]


def refusal(reply):
    return reply.status, reply.json["error"]["param"]


def record_of(live, name):
    return next(live.folder.rglob(f"adapters/{name.encode().hex()}.json"))


def test_the_list_is_paged_over_only_the_keys_adapters(live):
    key = key_for(live, "test-model", "d")
    assert page(live, key, "?limit=2") == ("ac", "c", True)
    assert page(live, key, "?limit=2&after=c") == ("de", "e", False)
    assert page(live, key_for(live, "nothing")) == ("", "", False)
    assert [each["name"] for each in live.admin("GET", "/tenants/acme/adapters").json["data"]] == list(BASES)


def test_another_adapter_looks_like_one_that_does_not_exist(live):
    key = key_for(live, "test-model", "d")
    for method in ("GET", "DELETE"):
        hidden, absent = (live.call(method, f"/v1/adapters/{name}", key=key) for name in "bz")
        assert hidden.status == 404
        assert hidden.json["error"]["message"] == absent.json["error"]["message"].replace("'z'", "'b'")
        assert [live.call(method, f"/v1/adapters/{name}", key=key).status for name in "ad"] == [200, 200]
    assert page(live, live.key)[0] == "bcef"


def test_a_key_replaces_only_its_own_adapters(live, mark_of):
    key = key_for(live, "test-model")
    assert refusal(upload(live, "b", NEW, key=key)) == (403, "name")
    assert [upload(live, name, NEW, key=key).status for name in "az"] == [200, 200]
    assert [mark_of(live, name) for name in "abz"] == [2, 1, 2]


def test_a_key_with_only_an_adapters_name_replaces_it_on_the_same_base_model(live, mark_of):
    key = key_for(live, "a", "z")
    assert refusal(upload(live, "a", NEW, key=key, model="other")) == (404, "model")
    assert refusal(upload(live, "z", NEW, key=key)) == (404, "model")
    assert mark_of(live, "a") == 1
    assert upload(live, "a", NEW, key=key).status == 200
    assert mark_of(live, "a") == 2
    live.admin("PATCH", "/tenants/acme", {"models": ["other"]})
    assert refusal(upload(live, "a", NEW, key=key)) == (404, "model")


def test_an_adapter_that_appears_during_an_upload_is_not_replaced(live, mark_of, monkeypatch):
    async def find_none(*given):
        return None

    monkeypatch.setattr(AdapterUploads, "_find_replaced", find_none)
    before = sorted(live.folder.rglob("*.safetensors"))
    assert refusal(upload(live, "b", NEW, key=key_for(live, "test-model"))) == (403, "name")
    assert mark_of(live, "b") == 1
    assert sorted(live.folder.rglob("*.safetensors")) == before


def test_an_adapter_whose_record_is_damaged_or_missing_is_only_for_keys_that_need_no_base_model(live):
    record_of(live, "a").write_bytes(b"cut")
    record_of(live, "c").unlink()
    by_base = key_for(live, "test-model")
    by_name = key_for(live, "a", "c")
    assert [page(live, key)[0] for key in (by_base, by_name, live.key)] == ["e", "a", "abdef"]
    for name, shown_status in [("a", 200), ("c", 503)]:
        path = f"/v1/adapters/{name}"
        assert [live.call(method, path, key=by_base).status for method in ("GET", "DELETE")] == [404, 404]
        assert refusal(upload(live, name, NEW, key=by_base)) == (403, "name")
        assert [live.call(method, path, key=by_name).status for method in ("GET", "DELETE")] == [shown_status, 200]
