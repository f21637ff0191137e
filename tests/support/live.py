"""The real gateway, engine loop and store on a loopback socket, with a scripted runner in place of the model."""

import asyncio
import http.client
import json
import socket
import sqlite3
import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

import openai
import uvloop

from fairlane.config import Settings
from fairlane.engine.loop import Engine
from fairlane.engine.pages import PagePool
from fairlane.engine.scheduler import Scheduler
from fairlane.gateway.dispatch import Dispatcher
from fairlane.gateway.served_model import Defaults, ServedModel
from fairlane.gateway.services import Services
from fairlane.messages import Load
from fairlane.server import HttpServer, bind
from fairlane.tenancy.first_start import establish
from fairlane.tenancy.sqlite import FILE_NAME, SqliteStore
from tests.support import wait_until
from tests.support.fake_runner import ScriptedRunner

ADMIN_KEY = "test-admin-key"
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
        return self.call(method, f"/admin{path}", body, key=ADMIN_KEY)

    def new_tenant(self, name):
        assert self.admin("POST", "/tenants", {"id": name}).status == 201
        return self.admin("POST", f"/tenants/{name}/keys", {}).json["key"]

    def sdk(self, key=None):
        return openai.OpenAI(base_url=self.url, api_key=key or self.key, max_retries=0)

    def raw_request(self, path, **fields):
        body = json.dumps(self.body(path, **fields))
        head = f"POST {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {self.key}\r\ncontent-length: {len(body)}"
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
    def __init__(self, port, key, services, runner, scheduler, server, folder):
        super().__init__(port, key)
        self.services, self.runner, self.scheduler, self.server, self.folder = (
            services,
            runner,
            scheduler,
            server,
            folder,
        )
        self.engine = services.dispatcher.engine

    def say(self, text):
        """Makes every reply this text, and then the end token."""
        script = [*self.services.model.encoder.tokenizer.encode(text).ids, END]
        self.runner.next_token = lambda output, sampling: script[len(output) % len(script)]

    def execute(self, statement):
        with closing(sqlite3.connect(self.folder / FILE_NAME)) as database:
            return database.execute(statement).fetchall()

    def ledger(self):
        return self.execute("SELECT outcome, prompt_tokens, completion_tokens FROM ledger")

    def wait_for_idle(self):
        wait_until(lambda: replace(self.engine.load, steps=0, preemptions=0, displacements=0) == Load())


@contextmanager
def serving(folder, encoder, *, rows=4, context_tokens=2048, defaults=None, **settings):
    settings = Settings(**settings)
    runner = ScriptedRunner()
    scheduler = Scheduler(PagePool(1024, 16), rows=rows, budget_tokens=64, context_tokens=context_tokens)
    engine = Engine(scheduler, runner)
    model = ServedModel("test-model", 1, 49152, context_tokens, encoder, defaults or Defaults(), frozenset([END]))
    with closing(SqliteStore(folder)) as store, bind("127.0.0.1", 0) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # so that a slow reader is felt at once
        credentials = asyncio.run(establish(store, ADMIN_KEY))
        services = Services(settings, model, Dispatcher(engine, settings), store, credentials.admin_hash, 16384)
        server = HttpServer(services, engine)
        live = Live(listener.getsockname()[1], credentials.new_tenant_key, services, runner, scheduler, server, folder)
        live.say("Hello there, world!")
        thread = threading.Thread(target=lambda: uvloop.run(server.serve([listener])))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield live
        finally:
            runner.let_go()
            server.should_exit = True
            thread.join()
        scheduler.audit()
