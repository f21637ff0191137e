"""Sends KV events on a ZeroMQ PUB socket, from a thread of its own. Each message is a topic, a number and a batch."""

import itertools
import threading
import time
from typing import Final

import msgspec
import zmq

from fairlane.config.kv_events import KVEventsConfig
from fairlane.engine.kv_cache.events import KVEventQueue
from fairlane.errors import StartupError

_SEND_EVERY_S: Final = 0.02
_BATCH_EVENTS: Final = 256  # encoding holds the GIL
_LINGER_MS: Final = 200


class KVEventPublisher:
    """A PUB socket drops what a slow subscriber has no room for, so sending never blocks."""

    def __init__(self, config: KVEventsConfig, page_tokens: int) -> None:
        self.queue = KVEventQueue(page_tokens, config.max_queue_size)
        self._topic = config.topic.encode()
        self._numbers = itertools.count()
        self._closing = threading.Event()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PUB)
        self._socket.sndhwm = config.hwm
        self._socket.ipv6 = "[" in config.endpoint
        try:
            (self._socket.bind if config.binds else self._socket.connect)(config.endpoint)
        except zmq.ZMQError as error:
            self._context.destroy(0)
            raise StartupError(f"--kv-events-config: cannot use {config.endpoint}: {error.strerror}") from error
        self.queue.cleared()  # of an earlier process under this topic
        self._thread = threading.Thread(target=self._run, name="fairlane-kv-events", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Once the engine has let go of the model."""
        self.queue.cleared()
        self._closing.set()
        self._thread.join()
        self._send()
        self._context.destroy(_LINGER_MS)

    def _run(self) -> None:
        while not self._closing.wait(_SEND_EVERY_S):
            self._send()

    def _send(self) -> None:
        while events := self.queue.take(_BATCH_EVENTS):
            number = next(self._numbers).to_bytes(8, "big")
            self._socket.send_multipart((self._topic, number, msgspec.msgpack.encode((time.time(), events))))
