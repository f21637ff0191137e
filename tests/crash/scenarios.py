"""What clients do while a fault strikes, and what must be true afterwards.

Each scenario has `prepare`, which runs before any fault; `play`, which notes what its client saw; `finish`, which
does what is left once the server works again, and is repeated until it returns true; and `check`.
"""

import hashlib
import http.client
import json
import os
from contextlib import closing, suppress
from dataclasses import dataclass
from fractions import Fraction

from tests.crash.fork_server import ADAPTER_TARGETS, GRANT_TOKENS, LETTER
from tests.support import peft_files
from tests.support.batches import ENDED, line
from tests.support.live import TEXT, Reply
from tests.support.money import PRICE, cost_of, credit

CUT_OFF = (ConnectionError, http.client.HTTPException)
QUOTAS = {"tokens_per_day": 10**6, "tokens_per_month": 10**7}
PROMPT = [10, 11, 12, 13, 14]
_POLL_S = 0.03
_PATIENCE_S = 0.3


class Unavailable(Exception):
    """The server answered with an error of its own, and so promised nothing."""


def accepted(reply):
    """A fault may fail a valid request, but may not have it refused as the client's mistake."""
    if reply.status >= 500:
        raise Unavailable(reply.text)
    assert reply.status < 300, reply.text
    return reply


def upload(api, key, content):
    fields = {'name="purpose"': "batch", 'name="file"; filename="in.jsonl"': content}
    parts = "".join(
        f"--cut\r\ncontent-disposition: form-data; {name}\r\n\r\n{text}\r\n" for name, text in fields.items()
    )
    headers = {"content-type": "multipart/form-data; boundary=cut"}
    return accepted(api.call("POST", "/v1/files", f"{parts}--cut--\r\n", key=key, headers=headers)).json["id"]


def prepaid_tenant(api):
    """Returns its key."""
    key = api.new_tenant("acme", limits=QUOTAS, prepaid=True, prices={"default": PRICE})
    accepted(credit(api, "acme", "1000"))
    return key


def counts(usage):
    return usage["prompt_tokens"], usage["completion_tokens"]


def meters(api):
    tenants = accepted(api.admin("GET", "/tenants?used=true&deleted=true")).json["data"]
    return {tenant["id"]: tenant["used"] for tenant in tenants}


def leases_are_closed(api):
    return not any(used["open"] or used["tokens_held"] for used in meters(api).values())


def check_books(api, records):
    """Each tenant's quota counters, balance and usage report are the ledger's sum, and no request has two records."""
    assert len({record["request_id"] for record in records}) == len(records)
    for tenant, used in meters(api).items():
        billed = sum(sum(counts(record)) for record in records if record["tenant"] == tenant)
        report = api.admin("GET", f"/tenants/{tenant}/usage?group_by=outcome").json["data"]
        assert used["tokens_today"] == billed
        assert used["tokens_this_month"] == billed
        assert sum(sum(counts(row)) for row in report) == billed
        spent = cost_of(record for record in records if record["tenant"] == tenant)
        credits = api.admin("GET", f"/tenants/{tenant}/credits").json["data"]
        assert Fraction(used["spend_this_month"]) == spent
        assert Fraction(used["balance"]) == sum(Fraction(each["amount"]) for each in credits) - spent
        assert used["spend_held"] == "0"


@dataclass
class Completion:
    """One request, and what its client saw. It has a key of its own, by which its record is found."""

    seed: int
    max_tokens: int
    stream: bool
    key: dict
    delivered_tokens: int = 0
    usage: dict | None = None
    got_error: bool = False

    def send(self, api):
        options = {"stream": True, "stream_options": {"include_usage": True}} if self.stream else {}
        body = json.dumps(api.body(TEXT, prompt=PROMPT, seed=self.seed, max_tokens=self.max_tokens, **options))
        with closing(http.client.HTTPConnection("127.0.0.1", api.port, timeout=60)) as connection:
            connection.request("POST", TEXT, body, {"authorization": f"Bearer {self.key['key']}"})
            with connection.getresponse() as response:
                assert response.status == 200 or response.status >= 500, response.read()
                if self.stream and response.status == 200:
                    for event in response:
                        if event.startswith(b"data: ") and event.endswith(b"\n"):
                            self._receive(event.removeprefix(b"data: ").strip())
                else:
                    self._receive(response.read())

    def _receive(self, data):
        if data == b"[DONE]":
            return
        document = json.loads(data)
        self.got_error |= "error" in document
        self.delivered_tokens += sum(choice["text"].count(LETTER) for choice in document.get("choices", []))
        self.usage = document.get("usage") or self.usage

    def check(self, records, generated_tokens):
        own = [record for record in records if record["key"] == self.key["id"]]
        if self.usage:
            assert counts(self.usage) == (len(PROMPT), self.delivered_tokens)
            assert [(record["outcome"], counts(record)) for record in own] == [("completed", counts(self.usage))]
            return
        assert len(own) in ([1] if self.delivered_tokens else [0, 1])
        for record in own:
            if record["outcome"] == "failed":  # the server's own error, which is free
                assert self.got_error
                assert counts(record) == (0, 0)
            else:
                assert self.delivered_tokens - GRANT_TOKENS <= record["completion_tokens"] <= generated_tokens
                assert record["prompt_tokens"] in ([len(PROMPT)] if record["completion_tokens"] else [0, len(PROMPT)])


class Requests:
    """A stream that needs several grants, and then a reply that is not streamed."""

    def __init__(self, rig):
        self._generated = rig.generated

    def prepare(self, api):
        prepaid_tenant(api)
        keys = [api.admin("POST", "/tenants/acme/keys", {}).json for _ in range(3)]
        self._completions = [Completion(1, 3 * GRANT_TOKENS, True, keys[0]), Completion(2, 3, False, keys[1])]
        self._later = Completion(3, 1, False, keys[2])

    def play(self, api, struck):
        for completion in self._completions:
            completion.send(api)

    def finish(self, api):
        if self._later not in self._completions:
            self._completions.append(self._later)
            self._later.send(api)
            assert self._later.usage, "the server says that it is ready, and fails a request"
        return True

    def check(self, api, records):
        assert {record["key"] for record in records} <= {completion.key["id"] for completion in self._completions}
        for completion in self._completions:
            completion.check(records, self._generated[completion.seed])


class Retries:
    """A stream and a whole reply, each with an Idempotency-Key. The client sends each until it has all of it."""

    OUTPUT_TOKENS = GRANT_TOKENS + 2

    def __init__(self, rig):
        self._generated = rig.generated
        self._log = rig.log
        self._replies = {}  # by seed

    def prepare(self, api):
        self._key = prepaid_tenant(api)

    def play(self, api, struck):
        for seed in (1, 2):
            self._replies[seed] = self._send(api, seed)

    def finish(self, api):
        """A retry may wait for a dead server's claim, and the clock stands still, so it gives up as an SDK would."""
        with suppress(TimeoutError):
            for seed in (1, 2):
                if seed not in self._replies or self._was_not_kept(seed):
                    self._replies[seed] = self._send(api, seed, timeout_s=_PATIENCE_S)
            return True
        return False

    def check(self, api, records):
        generated = [self._generated[seed] for seed in self._replies]
        assert {seed: self._send(api, seed) for seed in self._replies} == self._replies
        assert [self._generated[seed] for seed in self._replies] == generated
        billed = {r["request_id"]: (r["outcome"], counts(r)) for r in records if any(counts(r))}
        usage = (len(PROMPT), self.OUTPUT_TOKENS)
        assert billed == {request_id: ("completed", usage) for request_id, _ in self._replies.values()}

    def _was_not_kept(self, seed):
        """A reply is delivered even if the disk refuses it. Its retry is then another, and it is refunded."""
        return f"{self._replies[seed][0]} could not be kept" in self._log.read_text()

    def _send(self, api, seed, timeout_s=60):
        is_stream = seed == 1
        body = json.dumps(api.body(TEXT, prompt=PROMPT, seed=seed, max_tokens=self.OUTPUT_TOKENS, stream=is_stream))
        with closing(http.client.HTTPConnection("127.0.0.1", api.port, timeout=timeout_s)) as connection:
            connection.request("POST", TEXT, body, {"authorization": f"Bearer {self._key}", "idempotency-key": seed})
            with connection.getresponse() as response:
                reply = accepted(Reply(response.status, dict(response.getheaders()), response.read().decode()))
        if is_stream and reply.events[-1] != "[DONE]":
            raise Unavailable(reply.text)
        return reply.headers["x-request-id"], reply.text


class Batch:
    """An upload and a batch, to its end. The client repeats a step that it did not see succeed."""

    LINES = 3
    INPUT = "\n".join(line(number, max_tokens=2 + number) for number in range(LINES))

    def __init__(self, rig):
        self._file_id = None
        self._batch_id = None
        self._downloaded = None

    def prepare(self, api):
        self._key = prepaid_tenant(api)

    def play(self, api, struck):
        while not self.finish(api) and not struck.wait(_POLL_S):
            pass

    def finish(self, api):
        self._file_id = self._file_id or upload(api, self._key, self.INPUT)
        if not self._batch_id:
            body = {"input_file_id": self._file_id, "endpoint": TEXT, "completion_window": "24h"}
            self._batch_id = accepted(api.call("POST", "/v1/batches", body, key=self._key)).json["id"]
        batches = self._batches(api)
        if has_ended := all(batch["status"] in ENDED for batch in batches.values()):
            self._downloaded = self._downloaded or self._content(api, batches[self._batch_id].get("output_file_id"))
        return has_ended

    def check(self, api, records):
        """A batch whose creation was not acknowledged may exist too, and is then held to the same."""
        batches = self._batches(api)
        assert self._content(api, self._file_id) == self.INPUT
        assert self._content(api, batches[self._batch_id]["output_file_id"]) == self._downloaded
        answered = []
        for batch in batches.values():
            assert batch["status"] == "completed"
            assert batch["request_counts"] == {"total": self.LINES, "completed": self.LINES, "failed": 0}
            results = [json.loads(text) for text in self._content(api, batch["output_file_id"]).splitlines()]
            assert sorted(result["custom_id"] for result in results) == [str(n) for n in range(self.LINES)]
            usages = {r["response"]["request_id"]: counts(r["response"]["body"]["usage"]) for r in results}
            assert batch["usage"]["total_tokens"] == sum(map(sum, usages.values()))
            answered += [(request_id, "completed", usage) for request_id, usage in usages.items()]
        assert sorted((r["request_id"], r["outcome"], counts(r)) for r in records) == sorted(answered)
        for file in self._get(api, "/v1/files").json["data"]:
            assert len(self._content(api, file["id"])) == file["bytes"]

    def _batches(self, api):
        return {batch["id"]: batch for batch in self._get(api, "/v1/batches").json["data"]}

    def _content(self, api, file_id):
        return self._get(api, f"/v1/files/{file_id}/content").text

    def _get(self, api, path):
        return accepted(api.call("GET", path, key=self._key))


class Credits:
    """Credits and a correction. The client sends each again until it has been acknowledged."""

    POSTS = (("credits", "a", "1"), ("corrections", "a", "-0.25"), ("credits", "b", "-0.5"))

    def __init__(self, rig):
        self._unacknowledged = list(self.POSTS)

    def prepare(self, api):
        prepaid_tenant(api)

    def play(self, api, struck):
        self.finish(api)

    def finish(self, api):
        while self._unacknowledged:
            kind, name, amount = self._unacknowledged[0]
            accepted(api.admin("POST", f"/tenants/acme/{kind}", {"id": name, "amount": amount, "reason": "Why"}))
            del self._unacknowledged[0]
        return True

    def check(self, api, records):
        assert api.admin("GET", "/tenants/acme/credits").json["balance"] == "1000.75"
        assert [record["cost"] for record in records] == ["-0.25"]


class Admin:
    """Changes in a row, up to the first that is not acknowledged. That one must be whole or absent."""

    ACTIONS = ("tenant.create", "key.create", "key.rotate", "key.revoke", "tenant.delete")
    # After each number of changes: the tenants, and which of acme's keys work, in the order that they were made.
    STATES = (
        ({"old"}, []),
        ({"old", "acme"}, []),
        ({"old", "acme"}, [True]),
        ({"old", "acme"}, [False, True]),
        ({"old", "acme"}, [False, False]),
        ({"acme"}, [False, False]),
    )
    PRIVATE = "the old tenant's file"

    def __init__(self, rig):
        self._folder = rig.folder
        self._acknowledged = 0
        self._keys = []

    def prepare(self, api):
        self._old_key = api.new_tenant("old")
        self._old_file_id = upload(api, self._old_key, self.PRIVATE)
        self._old_usage = api.post(TEXT, key=self._old_key, max_tokens=1).json["usage"]
        self._audit_start = api.admin("GET", "/audit").json["next"]

    def play(self, api, struck):
        def change(method, path, body=None):
            reply = accepted(api.admin(method, path, body))
            self._acknowledged += 1
            return reply.json

        change("POST", "/tenants", {"id": "acme"})
        self._keys.append(change("POST", "/tenants/acme/keys", {}))
        self._keys.append(change("POST", f"/tenants/acme/keys/{self._keys[0]['id']}/rotate", {}))
        change("DELETE", f"/tenants/acme/keys/{self._keys[1]['id']}")
        change("DELETE", "/tenants/old")

    def finish(self, api):
        """Whether the old tenant's file is erased, if it must be."""
        names = [name for _, _, files in os.walk(self._folder) for name in files]
        return self._old_file_id not in names or api.admin("GET", "/tenants/old").status == 200

    def check(self, api, records):
        audit = api.admin("GET", f"/audit?after={self._audit_start}").json["data"]
        made = tuple(entry["action"] for entry in audit)
        assert made in (self.ACTIONS[: self._acknowledged], self.ACTIONS[: self._acknowledged + 1])
        tenants, working = self.STATES[len(made)]
        assert {tenant["id"] for tenant in api.admin("GET", "/tenants").json["data"]} - {"default"} == tenants
        assert [_works(api, key["key"]) for key in self._keys] == working[: len(self._keys)]
        if "acme" in tenants:
            listed = api.admin("GET", "/tenants/acme/keys").json["data"]
            assert sum(not key.get("revoked_at") for key in listed) == working.count(True)
        assert _works(api, self._old_key) == ("old" in tenants)
        if "old" in tenants:
            assert api.call("GET", f"/v1/files/{self._old_file_id}/content", key=self._old_key).text == self.PRIVATE
        assert [counts(record) for record in records] == [counts(self._old_usage)]


class Adapters:
    """An upload, a replacement and a deletion. Each version has a rank of its own."""

    STATES = ({"old": 1}, {"old": 1, "new": 2}, {"old": 1, "new": 3}, {"new": 3})

    def __init__(self, rig):
        self._folder = rig.folder
        self._acknowledged = 0

    def prepare(self, api):
        self._key = peft_files.adapters_key(api, "acme")
        self._upload(api, "old", 1)

    def play(self, api, struck):
        for rank in (2, 3):
            self._upload(api, "new", rank)
            self._acknowledged += 1
        accepted(api.call("DELETE", "/v1/adapters/old", key=self._key))
        self._acknowledged += 1

    def finish(self, api):
        """Whether the weights that no adapter has are erased."""
        return len(list(self._folder.rglob("*.safetensors"))) <= len(self._listed(api))

    def check(self, api, records):
        listed = self._listed(api)
        assert {each["name"]: each["rank"] for each in listed} in self.STATES[self._acknowledged :][:2]
        assert {each["status"] for each in listed} == {"ready"}
        for path in self._folder.rglob("*.safetensors"):
            assert hashlib.sha256(path.read_bytes()).hexdigest()[:32] in path.name
        for name in ("old", "new"):
            is_listed = any(each["name"] == name for each in listed)
            assert api.call("GET", f"/v1/models/{name}", key=self._key).status == (200 if is_listed else 404)

    def _listed(self, api):
        return accepted(api.call("GET", "/v1/adapters", key=self._key)).json["data"]

    def _upload(self, api, name, rank):
        files = peft_files.marked_adapter(rank=rank, targets=ADAPTER_TARGETS)
        accepted(peft_files.upload(api, name, files, key=self._key))


def _works(api, key):
    status = api.call("GET", "/v1/models", key=key).status
    assert status in (200, 401)
    return status == 200
