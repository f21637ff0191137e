"""uvicorn's HTTP protocol, with the limits that it lacks: on headers, on unread replies and on pipelining."""

import asyncio
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fairlane.config import Settings
from fairlane.gateway.errors import ApiError

MAX_HEADER_BYTES = 64 << 10
IDLE_TIMEOUT_S = 75  # longer than clients and load balancers keep an idle connection, so they close it first


class Connection(HttpToolsProtocol):
    def __init__(self, settings: Settings, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._settings = settings
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._header_room = MAX_HEADER_BYTES  # what may still come before the headers end or more body does
        self._in_headers = False
        self._deaf = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers(self._settings.header_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._read_timer, self._write_timer):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # In slices, because the parser buffers an unfinished header or trailer without telling anyone.
        while data and not self._deaf and not self.transport.is_closing():
            piece, data = data[: self._header_room], data[self._header_room :]
            self._header_room -= len(piece)
            super().data_received(piece)
            if not self._header_room:
                self._refuse(431, f"The headers exceed {MAX_HEADER_BYTES} bytes", "headers_too_large")

    def on_message_begin(self) -> None:
        if self.cycle and not self.cycle.response_complete:
            # uvicorn would stop reading to queue this request, and so miss a hang-up on the current one. Closing
            # after the current reply instead tells the client to send it again.
            self._deaf, self.cycle.keep_alive = True, False
        if not self._deaf:
            super().on_message_begin()
            self._in_headers = True
            self._expect_headers(self._settings.header_timeout)

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._deaf:
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if not self._deaf:
            self._in_headers, self._header_room = False, MAX_HEADER_BYTES
            self._expect_headers(None)
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if not self._deaf:
            self._header_room = MAX_HEADER_BYTES
            super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        # Unlike uvicorn's idle timer, this one is not put off by the rest of a refused body trickling in.
        self._expect_headers(IDLE_TIMEOUT_S)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(self._settings.write_timeout, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "The request is not valid HTTP", "invalid_http")

    def _expect_headers(self, within_s: float | None) -> None:
        if self._read_timer:
            self._read_timer.cancel()
        self._read_timer = None if within_s is None else self.loop.call_later(within_s, self._time_out)

    def _time_out(self) -> None:
        if self._in_headers:
            message = f"The headers did not arrive within {self._settings.header_timeout:g} s"
            self._refuse(408, message, "request_timeout")
        self.transport.abort()  # `close` would wait for ever on a client that does not read

    def _refuse(self, status: int, message: str, code: str) -> None:
        replying = self.cycle and self.cycle.response_started and not self.cycle.response_complete
        if not replying and not self.transport.is_closing():
            body = msgspec.json.encode(ApiError(status, message, code=code).document)
            head = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode() + body)
        self.transport.close()
