"""The real gateway, engine loop and store on a loopback socket, with a scripted runner in place of the model."""

import asyncio
import http.client
import json
import socket
import sqlite3
import threading
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace

import openai
import uvloop
from prometheus_client.parser import text_string_to_metric_families

from fairlane.config import Settings
from fairlane.engine.core import Engine
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.spec_decode.draft_lengths import AdaptiveLengths
from fairlane.engine.spec_decode.ngram import NgramDrafter
from fairlane.engine.spec_decode.speculator import Speculator
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import LoadedAdapter
from fairlane.engine_api import Capacity, EngineStats
from fairlane.errors import StartupError
from fairlane.gateway.app import Gateway
from fairlane.gateway.http.listeners import open_listeners
from fairlane.gateway.lifecycle import serve_until_stopped
from fairlane.gateway.pipeline.generation_config import Defaults
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.served_model import ServedModel
from fairlane.parsers.registry import detect_formats
from fairlane.tenancy.store_factory import open_store, prepare_store
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME
from tests.support import wait_until
from tests.support.fake_runner import ScriptedRunner, fake_kv_cache

ADMIN_KEY = "test-admin-key-of-the-suite"
METRICS_KEY = "test-metrics-key"
END = 2
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass
class Reply:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        data = [block.removeprefix("data: ") for block in self.text.split("\n\n") if block.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]


class Http:
    """A plain client of a server on this machine."""

    def __init__(self, port, key, model="test-model"):
        self.port, self.key, self.model = port, key, model
        self.admin_key = ADMIN_KEY
        self.url = f"http://127.0.0.1:{port}/v1"

    def call(self, method, path, body=None, *, key=None, headers=None):
        headers = ({} if key == "" else {"authorization": f"Bearer {key or self.key}"}) | (headers or {})
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
            response = connection.getresponse()
            return Reply(response.status, dict(response.getheaders()), response.read().decode())

    def body(self, path, **fields):
        return {"model": self.model} | ({"messages": HELLO} if path == CHAT else {"prompt": "Hello"}) | fields

    def post(self, path, *, key=None, **fields):
        return self.call("POST", path, self.body(path, **fields), key=key)

    def admin(self, method, path, body=None):
        return self.call(method, f"/admin{path}", body, key=self.admin_key)

    def records(self):
        found = [*(page := self.admin("GET", "/ledger").json)["data"]]
        while page["has_more"]:
            found += (page := self.admin("GET", f"/ledger?after={page['next']}").json)["data"]
        return found

    def metric(self, name, **labels):
        """The sum of its samples that have these labels."""
        families = text_string_to_metric_families(self.call("GET", "/metrics", key=self.admin_key).text)
        samples = (sample for family in families for sample in family.samples if sample.name == f"fairlane:{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def new_tenant(self, name, /, **fields):
        assert self.admin("POST", "/tenants", {"id": name, **fields}).status == 201
        return self.admin("POST", f"/tenants/{name}/keys", {}).json["key"]

    def sdk(self, key=None):
        return openai.OpenAI(base_url=self.url, api_key=key or self.key, max_retries=0)

    def raw_request(self, path, key=None, **fields):
        body = json.dumps(self.body(path, **fields))
        key = key or self.key
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\ncontent-length: {len(body)}"
        return f"{head}\r\n\r\n{body}".encode()

    def connect(self, data=b""):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(30)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(data)
        return connection


def read_until(connection, marker=None):
    """Reads up to a marker, or to the end of the connection."""
    data = bytearray()
    while (marker is None or marker not in data[-70_000:]) and (piece := connection.recv(65536)):
        data += piece
    return bytes(data)


class Live(Http):
    def __init__(self, port, key, gateway, runner, server, folder):
        super().__init__(port, key)
        self.gateway = gateway
        self.model_files = gateway.catalogue.models["test-model"].served
        self.state = gateway.state
        self.engine = gateway.engine_client.engine
        self.runner = runner
        self.scheduler = self.engine._models["test-model"].scheduler
        self.server = server
        self.folder = folder

    def say(self, text, model="test-model"):
        """Makes every reply this text, and then the end token."""
        self.loader.runners[model].next_token = _saying(text, self.model_files.encoder)

    def sampling_of(self, path=CHAT, **fields):
        """What the engine is given for a request."""
        seen = []
        self.runner.next_token = lambda output, sampling: seen.append(sampling) or END
        assert self.post(path, **fields).status == 200
        return seen[0]

    def execute(self, statement):
        with closing(sqlite3.connect(self.folder / FILE_NAME)) as database, database:
            return database.execute(statement).fetchall()

    def ledger(self):
        return [(r["outcome"], r["prompt_tokens"], r["completion_tokens"]) for r in self.records()]

    def wait_for_idle(self):
        wait_until(lambda: replace(self.engine.stats, steps=0, preemptions=0, displacements=0) == EngineStats())


def _saying(text, encoder):
    script = [*encoder.tokenizer.encode(text).ids, END]
    return lambda output, sampling: script[len(output) % len(script)]


class ScriptedAdapterStore:
    """An adapter changes no reply, but its file must be there when the engine wants it."""

    slot_count = 4

    def read(self, adapter):
        return LoadedAdapter(adapter.path.read_bytes(), 0.01)

    def install(self, slot, loaded):
        return iter(())

    def clear(self, slot):
        pass


@dataclass
class ScriptedLoader:
    """Every model that it loads has a scripted runner. It waits while `gate` is clear, and refuses `missing`."""

    settings: Settings
    engine: Engine
    encoder: object
    grammar_runtime: object
    rows: int
    context_tokens: int
    defaults: Defaults
    adapter_targets: dict = field(default_factory=dict)

    def __post_init__(self):
        self.runners = {}
        self.gate = threading.Event()
        self.gate.set()

    @contextmanager
    def held(self):
        """No load ends within the block."""
        self.gate.clear()
        try:
            yield
        finally:
            self.gate.set()

    def load(self, given):
        self.gate.wait()
        if given["model"] == "missing":
            raise StartupError("there is no such model")
        settings, name = self.settings, given["name"]
        context_tokens = given.get("max_model_len", self.context_tokens)
        runner = ScriptedRunner(_saying("Hello there, world!", self.encoder))  # a stored batch resumes at the start
        limits = {"rows": self.rows, "context_tokens": context_tokens, "queue_depth": settings.max_queue_depth}
        adapter_store = ScriptedAdapterStore() if self.adapter_targets else None
        scheduler = Scheduler(
            fake_kv_cache(1024, 16), budget_tokens=64, buffer_tokens=256, adapter_store=adapter_store, **limits
        )
        drafter = NgramDrafter()
        speculator = Speculator(scheduler, drafter, AdaptiveLengths(scheduler.cost_model, drafter), max_outputs=64)
        self.engine.add_model(name, StepLoop(scheduler, runner, speculator))
        self.runners[name] = runner
        formats = detect_formats(self.encoder.template, settings.tool_call_parser, settings.reasoning_parser)
        served = ServedModel(name, 1, 49152, context_tokens, self.encoder, self.defaults, frozenset([END]), formats)
        capacity = Capacity(16384, adapter_targets=self.adapter_targets)
        return GenerativeModel(served, settings, capacity, self.grammar_runtime)

    def unload(self, name):
        self.engine.remove_model(name)
        del self.runners[name]


@contextmanager
def serving(
    folder,
    encoder,
    grammar_runtime=None,
    *,
    rows=4,
    context_tokens=2048,
    defaults=None,
    admin_key=ADMIN_KEY,
    more_models=(),
    adapter_targets=(),
    **settings,
):
    settings = Settings(**{"data_dir": str(folder), "port": 0, "shutdown_timeout": 5, "request_log": False} | settings)
    engine = Engine(stuck_after_s=settings.step_timeout)
    loader = ScriptedLoader(settings, engine, encoder, grammar_runtime, rows, context_tokens, defaults or Defaults())
    loader.adapter_targets = dict(adapter_targets)
    models = [loader.load({"model": name, "name": name}) for name in ("test-model", *more_models)]
    runner = loader.runners["test-model"]
    store = open_store(settings)
    gateway = Gateway(settings, models, engine, store, admin_key=admin_key, metrics_key=METRICS_KEY, loader=loader)
    keys = []
    loops = []

    async def run():
        loops.append(asyncio.get_running_loop())
        try:
            keys.extend(await prepare_store(gateway.store, settings, has_admin_key=bool(admin_key)))
            await serve_until_stopped(gateway, server)
        finally:
            await store.aclose()

    with ExitStack() as resources:
        listeners = open_listeners(settings, resources)
        server = gateway.http_server(listeners)
        listener = listeners.main
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a slow reader is felt at once
        thread = threading.Thread(target=lambda: uvloop.run(run()))
        thread.start()

        def stop():
            for each in loader.runners.values():
                each.let_go()
            gateway.state.stopping = True
            thread.join()

        try:
            wait_until(lambda: server.started)
            live = Live(listener.getsockname()[1], keys[1], gateway, runner, server, folder)
            live.admin_key = admin_key or keys[0]
            live.admin_port = listeners.admin and listeners.admin.getsockname()[1]
            live.loader = loader
            live.loop = loops[0]
            live.stop = stop
            yield live
        finally:
            stop()
        engine._audit()
