"""--kv-events-config: vLLM's JSON, with a default endpoint that only this machine can reach."""

import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from fairlane.errors import StartupError

_ENDPOINT = re.compile(r"ipc://.+|tcp://(\*|[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})")
_OWN_HOSTS = ("ipc://", "tcp://*:", "tcp://0.0.0.0:", "tcp://127.", "tcp://[::]:", "tcp://[::1]:")

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class KVEventsConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["zmq", "null"] = "zmq"
    endpoint: str = "tcp://127.0.0.1:5557"
    bind: bool | None = None  # None leaves it to the endpoint
    topic: str = ""
    hwm: Count = 100_000  # messages that ZeroMQ keeps for a slow subscriber
    max_queue_size: Count = 100_000  # events that may wait for the publisher's thread

    @property
    def is_enabled(self) -> bool:
        return self.enable_kv_cache_events and self.publisher == "zmq"

    @property
    def binds(self) -> bool:
        """Or else it connects to a subscriber that listens."""
        return self.endpoint.startswith(_OWN_HOSTS) if self.bind is None else self.bind


def parse_kv_events(value: object, source: str) -> KVEventsConfig:
    """From JSON text, or from a table in the file."""
    try:
        table = msgspec.json.decode(value) if isinstance(value, str) else value
    except msgspec.DecodeError:
        table = None
    if not isinstance(table, dict):
        raise StartupError(f'{source}: give a JSON object, such as {{"enable_kv_cache_events": true}}')
    if unknown := [key for key in table if key not in KVEventsConfig.__struct_fields__]:
        raise StartupError(
            f"{source}: {unknown[0]!r} is not supported; the keys are {', '.join(KVEventsConfig.__struct_fields__)}"
        )
    for key, each in table.items():
        try:
            msgspec.convert({key: each}, KVEventsConfig)
        except msgspec.ValidationError as error:
            raise StartupError(f"{source}: {key} cannot be {each!r}; give {_valid_values(key)}") from error
    config = msgspec.convert(table, KVEventsConfig)
    if not (match := _ENDPOINT.fullmatch(config.endpoint)) or not 0 < int(match[2] or 1) <= 65535:
        raise StartupError(f"{source}: the endpoint {config.endpoint!r} is not like tcp://HOST:PORT or ipc://PATH")
    return config


def _valid_values(key: str) -> str:
    match key:
        case "publisher":
            return '"zmq" or "null"'
        case "endpoint" | "topic":
            return "text"
        case "hwm" | "max_queue_size":
            return "a whole number of at least 1"
        case _:
            return "true or false"
