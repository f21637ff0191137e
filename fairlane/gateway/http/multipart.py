"""Receives a multipart form, and hands its one large part on in chunks as it arrives."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import Request

from fairlane.gateway.errors import GatewayError, invalid, missing, shorten, unsupported
from fairlane.gateway.http.body import declared_bytes, request_timeout, require_uncompressed
from fairlane.gateway.http.middleware import tab_of

_MAX_FRAMING_BYTES = 64 << 10  # of a body, beside its parts
_MAX_FILENAME_CHARS = 255
_SLICE_BYTES = 16 << 10  # parsed in one turn of the event loop
_WRITE_BYTES = 256 << 10


class FormShape(NamedTuple):
    file: str  # the name of the large part
    max_file_bytes: int
    max_field_bytes: Mapping[str, int]  # of each other part, which is kept in memory
    remedy: str  # says what to send

    @property
    def max_other_bytes(self) -> int:
        return _MAX_FRAMING_BYTES + sum(self.max_field_bytes.values())


class Upload(NamedTuple):
    fields: dict[str, bytes]
    filename: str
    size_bytes: int

    def text(self, name: str) -> str:
        return _decode(self.fields.get(name, b""))


class _Form:
    """Collects the parts. A text part may have a filename too: the `requests` library gives one to every part."""

    def __init__(self, boundary: bytes, shape: FormShape) -> None:
        self.parts: dict[str, bytearray] = {}  # the file's has only what has not been taken yet
        self.filename = "upload"
        self.file_bytes = 0
        self.is_complete = False
        self._shape = shape
        self._part_name = ""
        self._header_name = b""
        self._header_value = b""
        self._disposition = b""
        self.parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_part,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def take_content(self, min_bytes: int) -> bytes:
        content = self.parts.get(self._shape.file, bytearray())
        if len(content) < min_bytes:
            return b""
        taken = bytes(content)
        content.clear()
        return taken

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = b""
        self._header_value = b""

    def _on_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        name = _decode(options.get(b"name", b""))
        if name not in (*self._shape.max_field_bytes, self._shape.file):
            raise unsupported(shorten(name) or "A part with no name")
        if name in self.parts:
            raise invalid(name, f"{name} is given more than once.")
        if name == self._shape.file and options.get(b"filename"):
            self.filename = _decode(options[b"filename"])[:_MAX_FILENAME_CHARS]
        self.parts[name] = bytearray()
        self._part_name = name

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        name = self._part_name
        self.parts[name] += data[start:end]
        if name == self._shape.file:
            self.file_bytes += end - start
        elif len(self.parts[name]) > (max_bytes := self._shape.max_field_bytes[name]):
            raise invalid(name, f"{name} is larger than its limit of {max_bytes:,} bytes. {self._shape.remedy}")

    def _on_end(self) -> None:
        self.is_complete = True


def least_file_bytes(request: Request, shape: FormShape) -> int:
    """What the headers alone say of the file's size. Refuses a file that is sure to be too large."""
    if (size_bytes := declared_bytes(request) - shape.max_other_bytes) > shape.max_file_bytes:
        raise _too_large(shape)
    return max(1, size_bytes)


async def receive_upload(
    request: Request, shape: FormShape, write: Callable[[bytes], Awaitable[None]], timeout_s: float
) -> Upload:
    """The parser runs on the event loop, so it gets a slice a turn and streams keep flowing."""
    require_uncompressed(request)
    content_type, options = parse_options_header(request.headers.get("content-type"))
    if content_type != b"multipart/form-data" or not options.get(b"boundary"):
        raise _invalid_form("The Content-Type header must be multipart/form-data, with a boundary.", shape)
    received_bytes = 0
    try:
        form = _Form(options[b"boundary"], shape)
        async for piece in _slices(request, timeout_s):
            form.parser.write(piece)
            received_bytes += len(piece)
            if max(form.file_bytes, received_bytes - shape.max_other_bytes) > shape.max_file_bytes:
                raise _too_large(shape)
            if content := form.take_content(_WRITE_BYTES):
                await write(content)
    except FormParserError as error:
        raise _invalid_form("The form cannot be read: it is not valid multipart data.", shape) from error
    if not form.is_complete:
        raise _invalid_form("The form is incomplete: it ends before its last boundary.", shape)
    if shape.file not in form.parts:
        raise missing(shape.file)
    if content := form.take_content(1):
        await write(content)
    fields = {name: bytes(value) for name, value in form.parts.items() if name != shape.file}
    return Upload(fields, form.filename, form.file_bytes)


async def _slices(request: Request, timeout_s: float) -> AsyncIterator[bytes]:
    """An upload may take long, but must not pause for longer than a whole JSON body may take."""
    chunks = request.stream()
    while True:
        try:
            async with asyncio.timeout(timeout_s):
                chunk = await anext(chunks, b"")
        except TimeoutError as error:
            raise request_timeout(f"The upload stalled: no data arrived for {timeout_s:g} seconds.") from error
        if not chunk:
            return
        for start in range(0, len(chunk), _SLICE_BYTES):
            await asyncio.sleep(0)
            await tab_of(request).wait_for_turn()
            yield chunk[start : start + _SLICE_BYTES]


def _decode(text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeError:
        return text.decode("latin-1")


def _too_large(shape: FormShape) -> GatewayError:
    message = f"The file is larger than the limit of {shape.max_file_bytes:,} bytes."
    return GatewayError(413, message, code="file_too_large")


def _invalid_form(problem: str, shape: FormShape) -> GatewayError:
    return GatewayError(400, f"{problem} {shape.remedy}", code="invalid_form")
