import codecs
import json

import pytest

from fairlane.batches.lines import read_lines, scan_lines, validate_input
from fairlane.batches.steps import finish
from tests.support.batches import line
from tests.support.live import CHAT, TEXT

LINES = [line("é"), line("two\u2028\x85parts"), line("🙂")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\n \r\n"])
def test_byte_order_marks_line_ends_blank_lines_and_utf_16_change_nothing(tmp_path, encoding, ending):
    (clean := tmp_path / "clean").write_bytes("\n".join(LINES).encode())
    (saved := tmp_path / "saved").write_bytes((ending + ending.join(LINES) + ending).encode(encoding))
    expected = [found for _, found in read_lines(clean)]
    assert [found.custom_id for found in expected] == ["é", "two\u2028\x85parts", "🙂"]
    assert [found for _, found in read_lines(saved)] == expected


def test_every_bad_line_is_reported_with_its_number(tmp_path):
    lines = [line(1), "", "{", line(1), line(2, url=CHAT), '{"custom_id": "3"}', line("x" * 400), "[" * 300, line(4)]
    (path := tmp_path / "in").write_bytes("\r\n".join(lines).encode() + b'\n{"custom_id": "\xe9"}')
    assert [(error.line, error.code) for error in finish(validate_input(path, 500, TEXT)).errors] == [
        (3, "invalid_json_line"),
        (4, "duplicate_custom_id"),
        (5, "mismatched_url"),
        (6, "invalid_request"),
        (7, "line_too_long"),
        (8, "invalid_request"),
        (10, "invalid_json_line"),
    ]


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (codecs.BOM_UTF8 + b"\n \n", "empty_file"),
        (line(1).encode("utf-16") + b"\n", "invalid_json_line"),
        ("\n".join(map(line, range(4))).encode(), "too_many_tasks"),
        (line(1).replace('"Say 1"', "[" * 100_000).encode(), "invalid_json_line"),
    ],
    ids=["empty", "cut", "long", "deep"],
)
def test_a_file_that_is_empty_truncated_too_long_or_too_deep_is_refused(tmp_path, data, code):
    (path := tmp_path / "in").write_bytes(data)
    assert [error.code for error in finish(validate_input(path, 10**6, None, max_lines=3)).errors] == [code]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"custom_id": "a"}', "The field 'method' is missing. Each line must be"),
        ('{"colour": 1}', "The field 'colour' is not allowed. Each line must be"),
        ('{"custom_id": true}', "custom_id must be a string of 1 to 512 characters, or a number."),
        ('{"custom_id": 1e999}', "custom_id must be a string"),
        ('{"method": "GET"}', "method must be POST."),
        (
            '{"url": "/v1/images"}',
            "url must be one of /v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings, /v1/rerank.",
        ),
        ("[]", "Each line must be a JSON object, and this one starts an array."),
        ('{"body": {"seed": NaN}}', "The line is not valid JSON at byte 18. JSON has no NaN or Infinity."),
        ("{oops}", "The line is not valid JSON at byte 1."),
    ],
)
def test_a_malformed_line_is_told_what_would_be_valid(tmp_path, text, message):
    (path := tmp_path / "in").write_text(text)
    (error,) = finish(validate_input(path, 500, None)).errors
    assert error.message.startswith(message)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("chars", [(64 << 10) - 1, 64 << 10, (64 << 10) + 1, 500_000])
def test_a_long_line_is_read_whole_but_in_pieces_with_a_pause_after_each(tmp_path, encoding, chars):
    long = line("long", prompt="🙂" * (chars - len(line("long", prompt=""))))
    (path := tmp_path / "in").write_text(f"{long}\n{line(2)}\n{long} ", encoding)
    scanned = list(scan_lines(path, chars))
    (_, first), (number, second), (_, third) = filter(None, scanned)
    assert json.loads(bytes(first.body)) == json.loads(long)["body"]
    assert (number, second.custom_id, third.code) == (2, "2", "line_too_long")
    assert scanned.count(None) >= 2 * (chars >> 16)


def with_custom_ids(path, *custom_ids):
    path.write_text("\n".join(json.dumps(json.loads(line(0)) | {"custom_id": each}) for each in custom_ids))
    return path


def test_a_numeric_custom_id_keeps_its_type_and_all_its_digits(tmp_path):
    custom_ids = [0, -1, 2.0, 2.5, 2**127 + 1, 2**127 + 2, "007", 7]
    path = with_custom_ids(tmp_path / "in", *custom_ids)
    assert finish(validate_input(path, 500, None)).errors == []
    assert repr([found.custom_id for _, found in read_lines(path)]) == repr(custom_ids)


def test_a_number_and_its_text_are_one_custom_id(tmp_path):
    errors = finish(validate_input(with_custom_ids(tmp_path / "in", 1, "1", 1.0), 500, None)).errors
    assert [(error.line, error.code) for error in errors] == [(2, "duplicate_custom_id"), (3, "duplicate_custom_id")]


def test_validation_can_pause_among_blank_lines(tmp_path):
    (path := tmp_path / "in").write_text("\n" * 1000)
    assert len(list(validate_input(path, 500, None))) == 1000
