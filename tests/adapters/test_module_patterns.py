import random
import re

import pytest

from fairlane.adapters.errors import BadAdapter, UnsupportedAdapter
from fairlane.adapters.module_patterns import ModuleNames

NAMES = ["a", "ab", "a.b", "a.1.b", "a.12.b_a", "b.2.a.b", "bb.a", "1"]
ATOMS = [*"ab1_.", r"\.", r"\d", r"\W", "[ab]", "[^a]", "[^a.]", "[0-9a]", r"[\d.]", ".*", ".*"]


def random_pattern(rng, depth=0):
    def part():
        if rng.random() < 0.1:
            return rng.choice(["^", "$", r"\b", r"\B", r"\A", r"\Z"])
        if depth < 2 and rng.random() < 0.3:
            atom = f"({rng.choice(['', '?:', '?=', '?!'])}{random_pattern(rng, depth + 1)})"
        else:
            atom = rng.choice(ATOMS)
        return atom if atom == ".*" else atom + rng.choice(["", "", "", "?", "*", "+", "*?", "{2}", "{1,2}"])

    return "|".join("".join(part() for _ in range(rng.randint(1, 3))) for _ in range(rng.choice([1, 1, 2])))


def test_random_patterns_match_what_re_matches():
    rng = random.Random(0)
    names = ModuleNames(NAMES)
    selective = 0
    for _ in range(3000):
        pattern = random_pattern(rng)
        for whole, match in ((True, re.fullmatch), (False, re.match)):
            expected = {name for name in NAMES if match(pattern, name)}
            assert names.matching("option", pattern, whole=whole) == expected, (pattern, whole)
            selective += 0 < len(expected) < len(NAMES)
    assert selective > 2000


def test_a_pattern_that_re_would_take_years_over_is_answered():
    names = ModuleNames(["model.layers.10.self_attn.q_proj" * 2])
    assert names.matching("option", "((.*)*.*)*x", whole=True) == set()


@pytest.mark.parametrize(
    "pattern", ["(a?){4000000000}", r"(a)\1", "(?<=a)b", "(?i)A", "(" * 2000 + ")" * 2000, "a" * 5000]
)
def test_a_pattern_that_is_too_complex_is_refused(pattern):
    with pytest.raises(UnsupportedAdapter, match=r"rank_pattern has the pattern .* too complex"):
        ModuleNames(NAMES).matching("rank_pattern", pattern, whole=True)


@pytest.mark.parametrize("pattern", ["(", "*a", "a{99999999999999999999}", "[z-a]"])
def test_a_malformed_pattern_is_refused(pattern):
    with pytest.raises(BadAdapter, match="not a valid regular expression"):
        ModuleNames(NAMES).matching("rank_pattern", pattern, whole=True)
