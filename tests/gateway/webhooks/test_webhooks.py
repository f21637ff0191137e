"""Webhooks, to a real receiver on loopback that checks them with the standard's own library."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

from fairlane.gateway.webhooks import notifier, sender
from tests.support import wait_until
from tests.support.contract import error_of
from tests.support.live import TEXT, serving
from tests.support.money import credit, set_prices


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        receiver = self.server
        receiver.calls.append((dict(self.headers), self.rfile.read(int(self.headers["content-length"]))))
        receiver.may_answer.wait(60)
        self.send_response(receiver.status)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Receiver(ThreadingHTTPServer):
    status = 204

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.calls = []
        self.may_answer = threading.Event()
        self.may_answer.set()

    def handle_error(self, request, client_address):
        """The sender has given up waiting."""

    def subscribe(self, server, **fields):
        self.hook = server.admin(
            "POST", "/webhooks", {"url": f"http://127.0.0.1:{self.server_port}/hook?t=1", **fields}
        ).json

    def events(self):
        verifier = Webhook(self.hook["secret"])
        return [verifier.verify(body, headers) for headers, body in self.calls]

    def messages(self, server):
        return server.admin("GET", f"/webhooks/{self.hook['id']}/messages").json["data"]

    @contextmanager
    def running(self):
        with self:
            threading.Thread(target=self.serve_forever, args=[0.01]).start()
            yield self
            self.may_answer.set()
            self.shutdown()


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr(notifier, "POLL_S", 0.02)
    monkeypatch.setattr(notifier, "CLAIM_S", 4)
    monkeypatch.setattr(sender, "RETRY_DELAYS_S", [0.05] * 3)
    with Receiver().running() as running:
        yield running


def drained(receiver, server):
    """The events before a last one, which follows them through the ledger and the outbox."""
    name = f"last{len(receiver.calls)}"
    server.post(TEXT, key=server.new_tenant(name, limits={"tokens_per_day": 3}))
    wait_until(lambda: any(event["data"]["tenant"] == name for event in receiver.events()))
    wait_until(lambda: all(message["status"] != "pending" for message in receiver.messages(server)))
    return [event for event in receiver.events() if not event["data"]["tenant"].startswith("last")]


def test_each_threshold_and_the_end_of_a_quota_are_sent_once_by_two_replicas(receiver, redis_server, start):
    replicas = [start(redis_url=redis_server.url) for _ in range(2)]
    receiver.subscribe(replicas[0], thresholds=[50, 90])
    key = replicas[0].new_tenant("acme", limits={"tokens_per_month": 70})
    assert [server.post(TEXT, key=key).status for server in replicas * 7] == [200] * 10 + [429] * 4
    events = drained(receiver, replicas[1])
    expected = [("limit.reached", 0), ("limit.threshold", 50), ("limit.threshold", 90)]
    assert sorted((event["type"], event["data"].get("percent", 0)) for event in events) == expected
    assert {(event["data"]["limit"], event["data"]["allowed"]) for event in events} == {("tokens_per_month", 70)}


def test_a_low_balance_is_sent_again_only_after_a_credit_and_a_keys_limit_names_the_key(receiver, redis_url, live):
    set_prices(live)
    receiver.subscribe(live, events=["balance.low", "limit.threshold"])
    key = live.new_tenant("acme", prepaid=True)
    for number in (1, 2):
        credit(live, "acme", "0.3", str(number))
        while live.post(TEXT, key=key).status == 200:
            pass
        assert [event["type"] for event in drained(receiver, live)] == ["balance.low"] * number
    made = live.admin("POST", "/tenants/default/keys", {"limits": {"spend_per_day": "0.07"}}).json
    live.post(TEXT, key=made["key"])
    data = drained(receiver, live)[-1]["data"]
    assert (data["key_id"], data["used"], data["allowed"]) == (made["id"], "0.061", "0.07")


def test_a_refusal_that_leaves_no_record_is_sent(receiver, live):
    receiver.subscribe(live, events=["limit.reached"])
    assert live.post(TEXT, key=live.new_tenant("acme", limits={"tokens_per_day": 30}), prompt=[7] * 40).status == 429
    assert wait_until(receiver.events)[0]["data"]["used"] == 0


def test_a_message_outlives_a_restart_and_keeps_its_id(receiver, redis_url, tmp_path, smollm_encoder):
    receiver.may_answer.clear()
    with serving(tmp_path, smollm_encoder, redis_url=redis_url) as live:
        receiver.subscribe(live, events=["limit.threshold"])
        key = live.new_tenant("acme", limits={"tokens_per_day": 8})
        live.post(TEXT, key=key)
        wait_until(lambda: receiver.calls)
        assert live.post(TEXT).status == 200  # while the receiver hangs
    receiver.may_answer.set()
    with serving(tmp_path, smollm_encoder, redis_url=redis_url) as live:
        wait_until(lambda: receiver.messages(live)[0]["status"] == "delivered")
    assert len(receiver.events()) == 2
    assert len({headers["webhook-id"] for headers, _ in receiver.calls}) == 1


def test_a_bill_that_no_server_has_looked_at_is_found_after_a_restart(
    receiver, redis_url, tmp_path, smollm_encoder, monkeypatch
):
    async def never_runs(self):
        pass

    with monkeypatch.context() as patch:
        patch.setattr(notifier.Notifier, "run", never_runs)
        with serving(tmp_path, smollm_encoder, redis_url=redis_url) as live:
            receiver.subscribe(live)
            live.post(TEXT, key=live.new_tenant("acme", limits={"tokens_per_day": 8}))
    with serving(tmp_path, smollm_encoder, redis_url=redis_url):
        assert wait_until(receiver.events)[0]["type"] == "limit.threshold"


@pytest.mark.parametrize(("status", "result"), [(500, "HTTP 500"), (307, "HTTP 307"), (None, "No reply within 0.2 s")])
def test_a_receiver_that_fails_is_retried_and_holds_up_no_other(receiver, live, monkeypatch, status, result):
    receiver.status = status or 200
    if not status:
        monkeypatch.setattr(sender, "TIMEOUT_S", 0.2)
        receiver.may_answer.clear()
    with Receiver().running() as healthy:
        for each in (receiver, healthy):
            each.subscribe(live)
            assert live.admin("POST", f"/webhooks/{each.hook['id']}/test").status == 202
        assert wait_until(healthy.events)[0]["type"] == "webhook.test"
    wait_until(lambda: receiver.messages(live)[0]["status"] == "failed")
    (message,) = receiver.messages(live)
    assert (message["attempts"], message["last_result"]) == (4, result)


def test_only_an_owner_sets_a_url_and_its_secrets_stay_out_of_the_audit_log(receiver, live):
    receiver.subscribe(live)
    assert live.call("POST", "/admin/webhooks", {"url": "http://127.0.0.1/"}).status == 401
    for url in ("file:///etc/passwd", "127.0.0.1/hook", "http://", "http://127.0.0.1:99999/", "http://a b/"):
        assert error_of(live.admin("POST", "/webhooks", {"url": url}), 400)["param"] == "url"
    assert receiver.hook["secret"] not in live.admin("GET", "/webhooks").text
    assert live.admin("DELETE", f"/webhooks/{receiver.hook['id']}").status == 200
    assert live.admin("GET", "/webhooks").json["data"] == []
    assert not any(text in live.admin("GET", "/audit").text for text in ("whsec_", "t=1"))
