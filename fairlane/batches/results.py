"""The lines of a batch job's output and error files."""

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairlane.batches.journal import Journal
from fairlane.batches.lines import CustomId, Line, Validation, scan_lines
from fairlane.batches.records import BatchError
from fairlane.batches.steps import Steps
from fairlane.batches.workspace import Workspace
from fairlane.json_lines import encode_line

_UNANSWERED_LINE_BYTES = 220  # without its custom_id
_WRITE_BYTES = 256 << 10


def output_line(number: int, custom_id: CustomId, status_code: int, request_id: str, body: Any) -> str:
    response = {"status_code": status_code, "request_id": request_id, "body": body}
    return _output(custom_id, response=response, error=None, **({} if status_code == 200 else {"line": number}))


def unanswered_bytes(found: Validation) -> int:
    """The most that the error file takes if no request is answered."""
    return found.custom_id_bytes + found.lines * _UNANSWERED_LINE_BYTES


def ordered_output(source: Path, journal: Journal, ending: str | None) -> Iterator[tuple[bool, bytes] | None]:
    """Whether each request succeeded, and its line, in the input's order. None is a chance to pause.

    A request that has no result gets an error for the job's `ending`, or is left out if that is None.
    """
    due = sorted(journal.finished, reverse=True)  # each is written, even if the input has since lost its line
    for found in scan_lines(source):
        while found and due and due[-1] <= found[0]:
            yield journal.finished[due[-1]].succeeded, journal.output(due.pop())
        if found and ending and found[0] not in journal.finished:
            yield False, _unanswered(*found, ending).encode() + b"\n"
        else:
            yield None
    for number in reversed(due):
        yield journal.finished[number].succeeded, journal.output(number)


def write_results(workspace: Workspace, journal: Journal, ending: str | None) -> Steps[tuple[Path, Path]]:
    """Returns the output file and the error file. One that would be empty does not exist."""
    paths = {succeeded: workspace.new_result_path() for succeeded in (True, False)}
    buffers = {succeeded: bytearray() for succeeded in paths}
    for result in ordered_output(workspace.input, journal, ending):
        yield
        if result:
            succeeded, data = result
            buffers[succeeded] += data
            if len(buffers[succeeded]) >= _WRITE_BYTES:
                workspace.append_result(paths[succeeded], bytes(buffers[succeeded]))
                buffers[succeeded].clear()
    for succeeded, rest in buffers.items():
        if rest:
            workspace.append_result(paths[succeeded], bytes(rest))
    return paths[True], paths[False]


def _unanswered(number: int, line: Line | BatchError, ending: str) -> str:
    if isinstance(line, BatchError):  # it was valid when the batch began
        error = {"code": "input_damaged", "message": "This line was damaged on the server's disk, and was not run."}
        return _output(None, response=None, error=error, line=number)
    what_happened = "failed" if ending == "failed" else f"was {ending}"
    error = {"code": f"batch_{ending}", "message": f"The batch {what_happened} before this request finished."}
    return _output(line.custom_id, response=None, error=error, line=number)


def _output(custom_id: CustomId | None, **fields: Any) -> str:
    return encode_line({"id": f"batch_req_{secrets.token_hex(16)}", "custom_id": custom_id, **fields}).decode()
