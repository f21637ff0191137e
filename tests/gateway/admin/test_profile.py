import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import wait_until
from tests.support.command import Fairlane
from tests.support.live import ADMIN_KEY, CHAT
from tests.support.traces import assert_well_formed, slices


def audited(live):
    return [entry for entry in live.admin("GET", "/audit").json["data"] if entry["action"] == "profile.take"]


def is_recording(live):
    return live.engine._models["test-model"].timer._recording is not None


def test_a_profile_has_every_models_steps_and_nothing_of_the_tenant_and_is_audited(redis_url, start):
    live = start(more_models=["other"])
    key = live.new_tenant("acme")
    operator = live.admin("POST", "/keys", {"name": "on call", "role": "operator"}).json["key"]
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(live.call, "POST", "/admin/profile", {"seconds": 60}, key=operator)
        wait_until(lambda: is_recording(live))
        messages = [{"role": "user", "content": "Xylophone"}]
        replies = [live.post(CHAT, key=key, model=model, messages=messages) for model in ("test-model", "other")]
        (entry,) = audited(live)
        live.state.stopping = True  # which cuts it short
        reply = asked.result()
    assert (reply.status, reply.headers["content-type"]) == (200, "application/json")
    assert_well_formed(reply.json)
    assert {step["name"] for step in slices(reply.json, "step")} == {"test-model", "other"}
    for secret in ("acme", "Xylo", "Hello", *(each.headers["x-request-id"] for each in replies)):
        assert secret not in reply.text
    assert (entry["actor"], entry["details"]) == ("on call", {"seconds": 60, "replica": live.gateway.registry.id})


def test_one_profile_is_taken_at_a_time_and_a_disconnect_ends_it(live):
    body = json.dumps({"seconds": 60})
    head = (
        f"POST /admin/profile HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {ADMIN_KEY}\r\ncontent-length: {len(body)}"
    )
    with live.connect(f"{head}\r\n\r\n{body}".encode()):
        wait_until(lambda: is_recording(live))
        refused = live.admin("POST", "/profile", {"seconds": 0.01})
        assert (refused.status, refused.json["error"]["code"]) == (409, "profile_in_progress")
        assert is_recording(live)
    wait_until(lambda: not is_recording(live))
    wait_until(lambda: live.admin("POST", "/profile", {"seconds": 0.01}).status == 200)
    assert len(audited(live)) == 2


def test_a_bad_request_or_a_lesser_key_starts_no_profile(live):
    for body in ({}, {"seconds": 0}, {"seconds": 61}, {"seconds": "5"}, {"seconds": None}):
        refused = live.admin("POST", "/profile", body)
        assert (refused.status, refused.json["error"]["param"]) == (400, "seconds")
    viewer = live.admin("POST", "/keys", {"name": "v", "role": "viewer"}).json["key"]
    assert live.call("POST", "/admin/profile", {"seconds": 1}, key=viewer).status == 403
    assert live.call("POST", "/admin/profile", {"seconds": 1}).status == 401
    assert audited(live) == []


def test_the_command_saves_the_trace(live, tmp_path):
    fairlane = Fairlane(live)
    fairlane("profile", "--seconds", "0.01", "-o", path := tmp_path / "trace.json")
    assert slices(json.loads(path.read_text()), "step") == []
    assert "no work" in fairlane.notes


@pytest.mark.parametrize(
    ("seconds", "name", "cause"),
    [("soon", "a.json", "--seconds"), ("90", "a.json", "no more than 60"), ("1", "none/a.json", "is not a folder")],
)
def test_the_command_explains_a_mistake_before_anything_is_recorded(live, tmp_path, seconds, name, cause):
    assert cause in Fairlane(live)("profile", "--seconds", seconds, "-o", tmp_path / name, fails=True)
    assert not (tmp_path / name).exists()
    assert audited(live) == []
