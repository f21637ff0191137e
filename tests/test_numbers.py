import pytest

from fairlane.numbers import parse_whole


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
