from array import array

import pytest

from fairlane.compare import tables
from fairlane.compare.records import Answer, Choice, Run
from fairlane.compare.report import build_report


def answer(line, prompt_tokens, text, agreed=0, divergences=(), custom_id="id"):
    choice = Choice(array("i", range(prompt_tokens)), array("i", range(4)), text)
    return Answer(line, custom_id, [choice], None, 0.5, 2.0, agreed, array("f", divergences))


def report_of(base, candidate, shares_tokenizer=True):
    runs = (Run("m", "bfloat16", "float16", each, 2.0, 1 << 20, 100.0, 1000, 1 << 30, 0) for each in (base, candidate))
    return build_report(*runs, shares_tokenizer=shares_tokenizer)


def test_figures_are_by_token_and_classes_by_the_bases_prompt():
    base = [answer(1, 127, "a"), answer(2, 128, "b"), answer(3, 200_000, "c"), Answer(4, "id", error="No.")]
    candidate = [
        answer(1, 130, "a", 4, [0] * 4),
        answer(2, 128, "x", 2, [1] * 4),
        Answer(3, "id", error="Long."),
        base[3],
    ]
    report = report_of(base, candidate)
    assert (report.top1_agreement, report.kl_mean, report.changed_answers) == (0.5, 0.5, 2)
    classes = [
        (each.min_prompt_tokens, each.max_prompt_tokens, each.top1_agreement) for each in report.by_prompt_length
    ]
    assert classes == [(1, 127, 1), (128, 511, 0.5), (131_072, None, 0)]
    speed = report.by_prompt_length[0].base
    assert (speed.first_token_s, speed.tokens_per_s, speed.kv_bytes) == (0.5, 2, 13_100)
    assert [change.line for change in report.changes] == [3, 2]
    assert (report.base.output_tokens_per_s, report.candidate.failed_requests) == (6, 2)
    assert "Line 3, in the candidate: Long." in tables.render(report, 120)


def test_different_tokenizers_give_no_agreement_and_say_so():
    report = report_of([answer(1, 5, "a")], [answer(1, 7, "b")], shares_tokenizer=False)
    assert (report.top1_agreement, report.kl_mean, report.changed_answers) == (None, None, 1)
    assert "different tokenizers" in tables.render(report, 120)


@pytest.mark.parametrize("text", ["\x1b[2J\x07\r\u202e" * 30, "北京" * 300, "e\u0301" * 900, "word " * 99, ""])
def test_answers_stay_in_their_columns_and_cannot_steer_the_terminal(text):
    shared = "The same beginning. " * 9
    report = report_of([answer(1, 5, shared + text, custom_id="\x1b[0m")], [answer(1, 5, shared + "other")])
    lines = tables.render(report, 83).split("\n\n")[1].splitlines()
    assert lines[0] == r"Line 1, \x1b[0m"
    assert lines[1].startswith("...")
    assert 2 <= len(lines) <= 6
    assert all(line.isprintable() for line in lines)
    assert {tables._width(line.partition("|")[0]) for line in lines[1:]} == {41}
    assert any("other" in line for line in lines)
