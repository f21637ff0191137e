from decimal import Decimal

import pytest

from fairlane.numbers import parse_number, parse_whole


@pytest.mark.parametrize(
    "text",
    [
        *["1000000", " +1000000 ", "1,000,000", "1_000_000", "1 000 000", "1\u00a0000\u202f000", "1'000’000"],
        *["1.000.000", "10,00,000", "1e6", "1.0E+06", "1000000.0", "1000000.000", "1,000,000.00", "1.000.000,00"],
        "１００００００",
    ],
)
def test_a_million_is_read_in_each_spelling_that_has_one_meaning(text):
    assert parse_whole(text) == 1_000_000


@pytest.mark.parametrize(
    ("text", "number"),
    [("500.0", 500), ("500,000", 500_000), ("-1,000", -1000), ("0.000", 0), ("007", 7), ("9" * 40 + ".0", 10**40 - 1)],
)
def test_other_numbers_are_exact(text, number):
    assert parse_whole(text) == number


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("500.000", "^'500.000' is ambiguous, .* thousands or decimals; write 500000 or 500$"),
        ("1.500", "is ambiguous, .* write 1500 if that is meant"),
        ("2M", "may mean 2,000,000 or 2,097,152"),
        ("32k", "may mean 32,000 or 32,768"),
        ("1.5", "has a fraction"),
        ("1e-3", "has a fraction"),
        ("1,000.5", "has a fraction"),
        ("1,5", "decimal comma"),
        ("500,00", "too few digits"),
        *[(text, "groups of three") for text in ["1,0000", "0,500", "1,000,00", "1.000.00", "1 2", "1__0"]],
        *[(text, "is not a whole number") for text in ["", "abc", "nan", "inf", "10²", "1e999999999", "0x10"]],
        ("9" * 5000, "too long"),
    ],
)
def test_a_refusal_names_its_cause(text, message):
    with pytest.raises(ValueError, match=message):
        parse_whole(text)


def test_a_number_that_may_have_a_fraction_is_ambiguous_only_if_both_meanings_are_likely():
    assert [*map(parse_number, ["1.125", "0.900", "1,500.25"])] == [*map(Decimal, ["1.125", "0.9", "1500.25"])]
    assert parse_number("1.500", high=1000) == Decimal("1.5")
    with pytest.raises(ValueError, match=r"write 1500 or 1\.5$"):
        parse_number("1.500")
