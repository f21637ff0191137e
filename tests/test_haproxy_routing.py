"""Where deploy/haproxy.cfg sends requests. The replicas are stand-ins that answer with their own number."""

import itertools
import json
import random
import secrets
import socket
import struct
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from fairlane.bench.words import some_words
from tests.support import wait_until
from tests.support.haproxy import DEPLOY, free_port, haproxy
from tests.support.live import CHAT, TEXT

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
SYSTEM = some_words(random.Random(0), 1500) + ' Say {"role": "user", "content": "]}"} \\ \n'
TOOLS = [{"name": "run", "parameters": {"properties": {"input": {"type": "string"}, "role": {"enum": ["user"]}}}}]


class StandIn(ThreadingHTTPServer):
    key, model = "fl-tenant_secret", "test-model"
    request_queue_size = 128

    def __init__(self, number, address):
        super().__init__(address, Handler)
        self.number = number
        self.port = self.server_address[1]
        self.status = 200
        self.held = []
        self.let_go = threading.Event()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200)

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        if self.headers["x-hold"]:
            self.server.held.append(self)
            self.server.let_go.wait()
        self.reply(401 if "wrong" in self.headers.get("authorization", "") else self.server.status)

    def reply(self, status):
        response_id = f"resp_{secrets.token_hex(12)}"
        with suppress(ConnectionError):
            self.send_response(status)
            if self.path == RESPONSES and status == 200:
                self.send_header("x-fairlane-response-id", response_id)
            self.end_headers()
            self.wfile.write(json.dumps({"replica": self.server.number, "id": response_id}).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def stand_in(number, address=("127.0.0.1", 0)):
    with StandIn(number, address) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.let_go.set()
            server.shutdown()


@pytest.fixture
def replicas():
    with ExitStack() as servers:
        yield [servers.enter_context(stand_in(number)) for number in range(3)]


@pytest.fixture
def front(replicas):
    with haproxy(replicas) as client:
        yield client


def send(front, path, body, **options):
    reply = front.call("POST", path, body, **options)
    assert reply.status == 200
    return reply.json["replica"]


@contextmanager
def holding(front, replicas, path, bodies):
    """Keeps these requests open. Yields how many of them each replica has."""
    with ExitStack() as connections:
        for count, body in enumerate(map(json.dumps, bodies), 1):
            head = f"POST {path} HTTP/1.1\r\nhost: x\r\nx-hold: 1\r\nauthorization: Bearer {front.key}\r\n"
            connections.enter_context(front.connect(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode()))
            wait_until(lambda count=count: sum(len(replica.held) for replica in replicas) == count)
        yield [len(replica.held) for replica in replicas]
    for replica in replicas:
        replica.held.clear()


def history(texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]


def chat(texts):
    return {"messages": [{"role": "system", "content": SYSTEM}, *history(texts)], "model": "m", "tools": TOOLS}


def anthropic(texts):
    """The last message alone is in parts, to carry its cache_control, and the system prompt changes."""
    last = {"role": "user", "content": [{"type": "text", "text": texts[-1], "cache_control": {"type": "ephemeral"}}]}
    system = [{"type": "text", "text": f"x-anthropic-billing-header: {len(texts)}"}, {"type": "text", "text": SYSTEM}]
    return {"messages": [*history(texts[:-1]), last], "system": system}


def responses(texts):
    items = [item | {"content": [{"type": "input_text", "text": item["content"]}]} for item in history(texts)]
    return {"instructions": SYSTEM, "tools": TOOLS, "input": texts[0] if len(texts) == 1 else items}


def agent(texts):
    """One user message, and then thousands of tool calls, which outgrow HAProxy's buffer."""
    call = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "run", "arguments": "{}"}}]}
    return {"messages": chat(texts[:1])["messages"] + [call, {"role": "tool", "content": "ok"}] * 200 * len(texts)}


CLIENTS = {
    "chat": (CHAT, chat),
    "chat, sorted and indented": (CHAT, lambda texts: json.dumps(chat(texts), sort_keys=True, indent="\t")),
    "chat, compact": (CHAT, lambda texts: json.dumps(chat(texts), separators=(",", ":"))),
    "chat, with a huge first message": (CHAT, lambda texts: chat([texts[0] * 600, *texts[1:]])),
    "agent": (CHAT, agent),
    "anthropic": (MESSAGES + "?beta=true", anthropic),
    "responses": (RESPONSES, responses),
    "completions": (TEXT, lambda texts: {"prompt": SYSTEM + "".join(texts)}),
    "completions, short at first": (TEXT, lambda texts: {"prompt": ["".join([texts[0][:100], *texts[1:]])]}),
    "completions, of tokens": (TEXT, lambda texts: {"prompt": list((SYSTEM[:999] + "".join(texts)).encode())}),
    "named": (CHAT, lambda texts: chat(texts[-1:]) | {"prompt_cache_key": texts[0][:40]}),
}


@pytest.mark.parametrize(("path", "body_of"), CLIENTS.values(), ids=CLIENTS)
def test_a_tenants_conversations_spread_over_the_replicas_and_each_stays_on_one(front, path, body_of):
    rng = random.Random(1)
    homes = Counter()
    for _ in range(12):
        texts = [some_words(rng, 70) + ' "quoted" \\' for _ in range(7)]
        places = {send(front, path, body_of(texts[:count])) for count in (1, 3, 5, 7)}
        assert len(places) == 1
        homes.update(places)
    assert homes == {0: 4, 1: 4, 2: 4}


def test_conversations_that_open_alike_part_once_they_have_differed(front, replicas):
    first = send(front, CHAT, chat(["Hi"]))
    assert send(front, CHAT, chat(["Hi", "Hello", "one"])) == first
    replicas[first].status = 503
    second = send(front, CHAT, chat(["Hi", "Hello", "two"]))
    replicas[first].status = 200
    assert second != first
    later = [send(front, CHAT, chat(["Hi", "Hello", word, "Yes?", "More"])) for word in ("one", "two")]
    assert later == [first, second]


def test_a_chain_of_stored_responses_stays_on_one_replica(front):
    homes = set()
    for number in range(20):
        chain = [front.call("POST", RESPONSES, {"input": f"Question {number}"}).json]
        for turn in range(3):
            chain.append(
                front.call("POST", RESPONSES, {"input": f"{turn}", "previous_response_id": chain[-1]["id"]}).json
            )
        (home,) = {each["replica"] for each in chain}
        homes.add(home)
    assert homes == {0, 1, 2}


def test_a_tenants_keys_share_its_homes_and_nobody_else_can_move_them(front, replicas):
    body = chat(["Hi"]) | {"prompt_cache_key": "shared"}
    home = send(front, CHAT, body)
    replicas[home].status = 503
    assert front.call("POST", CHAT, body, key="fl-tenant_wrong").status == 401
    assert send(front, CHAT, body, key="fl-other_secret") != home
    replicas[home].status = 200
    assert {send(front, CHAT, body, key="", headers={"x-api-key": "fl-tenant_second"}) for _ in range(3)} == {home}


def test_new_conversations_go_where_the_load_is_least(front, replicas):
    with holding(front, replicas, CHAT, [chat([f"Question {number}"]) for number in range(30)]) as loads:
        assert loads == [10, 10, 10]


@pytest.mark.parametrize(
    ("text", "at_home"), [("Hi", 10), ("Hi" * 100, 14), ("Hi" * 5000, 22)], ids=["tiny", "short", "long"]
)
def test_a_crowded_home_is_left_and_the_sooner_the_shorter_the_prompt(front, replicas, text, at_home):
    body = {"messages": history([text])}
    home = send(front, CHAT, body)
    with holding(front, replicas, CHAT, [body] * 30) as loads:
        assert loads[home] == at_home


HOSTILE = {
    "open arrays": '{"messages":' + "[" * 130_000,
    "open objects": '{"messages":[' + '{"a":' * 26_000,
    "shallow nests": '{"messages":[' + ("{" * 40 + "}" * 40) * 1600,
    "empty messages": '{"messages":[' + "{}," * 43_000,
    "late role": '{"messages":[{' + '"a":[],' * 18_000 + '"role":"user"}]}',
    "keys": '"messages"' * 13_000,
    "keys and spaces": ('"prompt_cache_key"' + " " * 1000) * 128,
    "quotes": '{"messages":[{"role":"user",' + '"' * 130_000,
    "texts": '{"messages":[{"role":"user",' + '"text":"",' * 13_000,
    "escapes": '{"input":"' + "\\" * 130_001,
    "a number": '{"prompt":1e' + "9" * 130_000,
    "digits": '{"prompt":[' + "9" * 130_000,
    "noise": random.Random(0).randbytes(130_000),
}


def test_no_body_takes_haproxy_much_longer_than_it_takes_to_pass_an_upload_on(front):
    """In processor time. A pattern that took quadratic time would be slower by a thousand times and more."""
    (process,) = (child for child in psutil.Process().children() if child.name() == "haproxy")

    def processor_s(path, body):
        before = sum(process.cpu_times()[:2])
        for _ in range(5):
            send(front, path, body)
        return (sum(process.cpu_times()[:2]) - before) / 5

    upload_s = max(0.001, processor_s("/v1/files", b"x" * 130_000))
    for name, body in HOSTILE.items():
        for path in (RESPONSES, TEXT):
            assert processor_s(path, body) < 50 * upload_s, name


@contextmanager
def name_server(addresses):
    """Answers every query with what the list holds then."""

    def serve():
        while (query := listener.recvfrom(512))[0]:
            data, client = query
            question = data[12 : data.index(0, 12) + 5]
            given = list(addresses) if question[-4:-2] == b"\0\1" else []
            records = b"".join(b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 1, 4) + socket.inet_aton(a) for a in given)
            listener.sendto(data[:2] + struct.pack(">5H", 0x8180, 1, len(given), 0, 0) + question + records, client)

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        (thread := threading.Thread(target=serve)).start()
        try:
            yield listener.getsockname()[1]
        finally:
            listener.sendto(b"", listener.getsockname())
            thread.join()


def test_haproxy_follows_a_name_as_replicas_come_and_go(tmp_path):
    port = free_port()
    hosts = [f"127.0.0.{number}" for number in range(1, 6)]
    listed = hosts[:2]

    def reached():
        replies = (front.call("POST", CHAT, chat([secrets.token_hex()])) for _ in range(60))
        return {reply.json.get("replica") for reply in replies}

    with ExitStack() as servers:
        replicas = [servers.enter_context(stand_in(number, (host, port))) for number, host in enumerate(hosts)]
        resolver = f"nameserver test 127.0.0.1:{servers.enter_context(name_server(listed))}"
        text = (DEPLOY / "haproxy.cfg").read_text().replace("parse-resolv-conf", resolver)
        (configuration := tmp_path / "haproxy.cfg").write_text(f"global\n setenv REPLICAS replicas.test:{port}\n{text}")
        front = servers.enter_context(haproxy(replicas, configuration))
        wait_until(lambda: reached() == {0, 1})
        listed[:] = hosts[1:]
        wait_until(lambda: reached() == {1, 2, 3, 4})
        texts = [secrets.token_hex() for _ in range(5)]
        assert len({send(front, TEXT, {"prompt": SYSTEM + "".join(texts[:n])}) for n in range(1, 6)}) == 1
