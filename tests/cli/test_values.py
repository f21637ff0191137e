import pytest

from fairlane.cli.values import parse_amount

EXACT = "123456789012.123456789012345678901234"


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        ("1,000,000", "1000000"),
        ("1_000_000", "1000000"),
        ("1 000", "1000"),
        ("-1,200.50", "-1200.50"),
        ("\N{MINUS SIGN}5", "-5"),
        (" .5 ", ".5"),
        ("1.500", "1.500"),
        (EXACT, EXACT),
    ],
)
def test_an_amount_is_read_as_it_is_typed(typed, read):
    assert parse_amount(typed) == read


@pytest.mark.parametrize("typed", ["1,5", "1,500", "0,500", "-12,50"])
def test_one_comma_in_an_amount_is_ambiguous(typed):
    with pytest.raises(ValueError, match="ambiguous, as a comma"):
        parse_amount(typed)


@pytest.mark.parametrize("typed", ["", "nan", "inf", "$5", "1.000,50", "1,00,0", "1,000_000", "5k", "1e999"])
def test_what_is_no_amount_gets_an_example(typed):
    with pytest.raises(ValueError, match=r"such as 1200\.50"):
        parse_amount(typed)
