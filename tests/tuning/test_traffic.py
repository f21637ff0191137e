import itertools
import json
import random

import pytest

from fairlane.errors import StartupError
from fairlane.tuning.daily_cost import day_of
from fairlane.tuning.requests import Request
from fairlane.tuning.traffic import Traffic, read_traffic
from tests.support.command import Fairlane
from tests.support.live import TEXT

HEADER = "request_id,tenant,model,tier,prompt_tokens,cached_tokens,completion_tokens,started_at"
ROWS = ["r1,a,m,default,1200,1024,30,2026-11-01T09:00:00.250Z", "r2,b,m,flex,50,0,7,2026-11-01T09:00:05.000Z"]
AT_S = 1793523600
EXPECTED = [Request(AT_S + 0.25, 1200, 30, 1024, 0), Request(AT_S + 5, 50, 7, 0, 1)]
PLAIN = "\n".join([HEADER, *ROWS])


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", model="m", tenants=None):
        (path := tmp_path / "traffic").write_bytes(text.encode(encoding))
        return read_traffic(str(path), model, tenants)

    return read


def test_every_format_that_a_server_exports_gives_the_same_requests(live, read):
    key = live.new_tenant("acme")
    usages = [live.post(TEXT, key=each, prompt=[7] * 70, max_tokens=3).json["usage"] for each in (key, key, None)]
    assert usages[1]["prompt_tokens_details"]["cached_tokens"]
    fairlane = Fairlane(live)
    fairlane("corrections", "add", "acme", 1, "--id", "c1", "--reason", "late")
    page = json.dumps(live.admin("GET", "/ledger").json, indent=1)
    table = live.admin("GET", "/ledger?format=csv&order=desc").text
    for export in (fairlane("usage", "--records"), fairlane("usage", "--records", "--csv"), page, table, page + page):
        assert [request[1:] for request in read(export).requests] == [
            (70, usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"], tenant)
            for usage, tenant in zip(usages, (0, 0, 1), strict=True)
        ]
    for totals in (fairlane("usage"), fairlane("usage", "--csv")):
        with pytest.raises(StartupError, match=r"has totals.*--records"):
            read(totals)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.replace("\n", "\r\n") + "\r\n,,,,\r\n",
        "sep=;\nNovember;;\n\n" + PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t").replace("prompt_tokens", " Prompt Tokens"),
        PLAIN.replace("1200", '"1,200"').replace(",30,", ",30.0,"),
        PLAIN.replace("T09", " 09").replace("Z", "+00"),  # as PostgreSQL writes it
        PLAIN.replace("2026-11-01T09", "2026/11/1 9").replace("Z", ""),
        PLAIN.replace("T09", "T10").replace("Z", "+01:00"),
        "\n".join([HEADER, ROWS[1], HEADER, *ROWS]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_ledger_is_read_however_it_was_saved(read, text, encoding):
    assert read(text, encoding).requests == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is not a ledger"),
        (HEADER, "has no request"),
        (PLAIN.replace("started_at", "at"), "no column started_at"),
        (PLAIN.replace("2026-11-01T09:00:05.000Z", "01/11/2026 09:00"), "line 3: started_at is '01/11/2026 09:00'"),
        (PLAIN.replace("1200", "1.200"), "line 2: prompt_tokens: '1.200' is ambiguous"),
        (PLAIN.replace("1200", "1,200"), "line 2: it has 9 cells"),
        (PLAIN.replace("1200", "-5"), "line 2: prompt_tokens is -5"),
        (PLAIN.replace("1200", "12"), "line 2: cached_tokens is 1024, which is more"),
        (PLAIN[:-30], "line 3: "),
        (PLAIN.replace("a,m", "a,x").replace("b,m", "b,y"), "several models.*--served-model-name"),
        (
            '{"started_at": "2026-11-01 09:00", "prompt_tokens": 1, "completion_tokens": 1}\n{"a',
            "line 2: it is not valid",
        ),
        (PLAIN + "\nTotal,,,,1250,1024,37,", "line 4: started_at is empty; remove"),
        ('# November\n{"prompt_tokens": 1}', "text above its first JSON record"),
        ("[1]", "record 1: it is not a JSON object"),
    ],
)
def test_a_fault_is_named(read, text, cause):
    with pytest.raises(StartupError, match=cause):
        read(text)


def test_refunds_batch_lines_and_other_models_are_left_out(read):
    others = [f"r{n},a,{rest},2026-11-01T09:00:09Z" for n, rest in enumerate(("m,default,0,0,0", "m,batch,9,0,9"), 2)]
    traffic = read("\n".join([PLAIN, *others, "r4,a,other,default,9,0,9,2026-11-01T09:00:09Z"]))
    assert traffic.requests == EXPECTED[:1]
    assert "2 batch lines" in traffic.notes[0]
    assert "1 requests for other models" in traffic.notes[1]


def test_a_mooncake_trace_hits_what_the_cache_has_room_for_and_its_ticks_are_spread(read):
    lines = [
        {
            "timestamp": number // 10 * 3000,
            "input_length": 1500,
            "output_length": 8,
            "hash_ids": [0, 1 + number % 3, 99 + number],
        }
        for number in range(30)
    ]
    traffic = read("\n".join(map(json.dumps, lines)), tenants=3)
    assert len({request.at_s for request in traffic.requests}) == 30
    assert {request.tenant for request in traffic.requests} == {0, 1, 2}
    for kv_tokens, cached in ((10**5, 512), (256 * 3, 256)):
        fitted = traffic.fitted(size_scale=0.5, context_tokens=8192, kv_tokens=kv_tokens)
        assert {request[1:4] for request in fitted.requests[3:]} == {(750, 4, cached)}


def test_an_azure_trace_is_cut_to_the_context_with_a_note(read):
    traffic = read("TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03.9799600,4808,10\n")
    fitted = traffic.fitted(size_scale=1, context_tokens=1000, kv_tokens=1000)
    assert fitted.requests[0][1:3] == (990, 10)
    assert "100.0% of the requests were cut" in fitted.notes[-1]


@pytest.mark.parametrize("seed", range(20))
def test_a_sample_comes_at_one_request_a_second_and_fits_the_context(seed):
    rng = random.Random(seed)
    gaps_s = [rng.choice([0, 0.1, 5, 40_000]) for _ in range(rng.choice([1, 30, 500]))]
    requests = [
        Request(at_s, rng.randrange(3000), rng.randrange(3000), rng.randrange(3000), rng.randrange(50))
        for at_s in itertools.accumulate(gaps_s)
    ]
    context = rng.choice([2, 100, 4000])
    traffic = Traffic("", requests, has_times=seed % 4 > 0)
    sample = traffic.fitted(size_scale=rng.choice([0.01, 1, 3]), context_tokens=context, kv_tokens=1).sample(101)
    assert len(sample) == 101
    assert [request.at_s for request in sample] == sorted(request.at_s for request in sample)
    assert 80 < sample[-1].at_s <= 101.001
    assert max(request.tenant for request in sample) + 1 == len({request.tenant for request in sample})
    for request in sample:
        assert 0 <= request.cached_tokens < request.prompt_tokens <= context - request.output_tokens < context


def test_a_day_is_costed_by_the_traffics_own_hours():
    """Two days, on which 09:00 has 30 requests and then 10, and every other hour has 1."""
    counts = [{9: 30, 33: 10}.get(hour, 1) for hour in range(48)]
    requests = [Request(86400 + 3600 * hour + n, 900, 100) for hour, count in enumerate(counts) for n in range(count)]
    day = day_of(Traffic("", requests, has_times=True), 12 / 3600, 8, 2.0, "EUR")
    assert day.requests_by_hour == [*[1] * 9, 20, *[1] * 14]
    assert day.replicas == 3
    kept, scaled, grown, full = (cost.per_million_tokens for cost in day.costs)
    assert kept == pytest.approx(2 * 72 / 0.043)
    assert scaled == pytest.approx(2 * 25 / 0.043)
    assert grown == pytest.approx(2 * 24 / (0.043 * 12 / 30))
    assert full == pytest.approx(2 / 0.012)
    assert day.costs[0].per_million_output_tokens == pytest.approx(10 * kept)


def test_without_a_profile_the_idle_hours_are_still_paid_for():
    day = day_of(read_traffic("chat", "m", None), 1, 6, None, "USD")
    assert day.costs[0].machine_hours_per_million_tokens == pytest.approx(24e6 / (6 * 3600 * 256))
    assert day.costs[0].per_million_tokens is None


def test_a_spreadsheets_legacy_encoding_is_refused_with_the_line_and_the_remedy(tmp_path):
    (path := tmp_path / "ledger.CSV").write_bytes(PLAIN.replace("r2,b", "r2,bé").encode("cp1252"))
    with pytest.raises(StartupError, match=r"at line 3; save it as CSV UTF-8$"):
        read_traffic(str(path), "m", None)
