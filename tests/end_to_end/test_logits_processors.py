"""The manual's example on a real server, beside processors that misbehave."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fairlane.config import load_settings
from fairlane.errors import StartupError
from fairlane.gateway.pipeline.logits_processors import LogitsProcessors, import_processors
from fairlane.logits_processors import Model
from tests.support import SMOLLM
from tests.support.batches import ended, line, read, submit
from tests.support.live import CHAT, TEXT
from tests.support.pooling import serving
from tests.support.traces import slices

MANUAL = (Path(__file__).parents[2] / "docs" / "logits-processors.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
REQUEST = json.loads(re.search(r"-d '(.*?)'\n", MANUAL, re.DOTALL)[1])
FLAG = re.search(r"fairlane serve \S+ --logits-processors (\S+)", MANUAL)[1]
OTHERS = """
import msgspec
from fairlane.logits_processors import LogitsProcessor

class Failing(LogitsProcessor):
    class Arguments(msgspec.Struct):
        fault: str
        after_tokens: int = 2

    def prepare(self, arguments):
        assert arguments.fault != "prepare", "a secret"
        return arguments

    def apply(self, logits, rows):
        for own, row in zip(logits, rows):
            if len(row.output) >= row.arguments.after_tokens:
                assert row.arguments.fault != "raise", "a secret"
                own.fill_(float(row.arguments.fault))
        return logits

class Counting(LogitsProcessor):
    is_always_on = True
    rows = 0

    def apply(self, logits, rows):
        Counting.rows += len(rows)
        return logits

class Unfinished(LogitsProcessor):
    is_always_on = True

class Unusable(Counting):
    is_always_on = False

class Untyped(Counting):
    Arguments = dict

class Ambiguous(Counting):
    class Arguments(msgspec.Struct):
        items: list[int] | set[int]

class Twin(Failing):
    pass

class Broken(Counting):
    def __init__(self, model):
        raise KeyError(model.name)
"""


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processors")
    sources = {"my_processors": EXAMPLE, "other_processors": OTHERS, "needy_processors": "import no_such_library"}
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield
    for name in sources:
        sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def server(modules, tmp_path_factory):
    names = FLAG, "other_processors:Failing", "other_processors:Counting"
    limits = {"kv_cache_memory": 64 << 20, "max_num_batched_tokens": 64, "max_loras": 0}
    with serving(tmp_path_factory.mktemp("data"), model=SMOLLM, logits_processors=names, **limits) as client:
        yield client


def said(reply):
    assert reply.status == 200, reply.text
    return [choice["message"]["content"] for choice in reply.json["choices"]]


def test_the_manuals_request_loses_its_word_in_every_choice_api_and_batch(server):
    assert "Paris" in said(server.call("POST", CHAT, REQUEST | {"vllm_xargs": {"banned_words": None}}))[0]
    (text,) = said(server.call("POST", CHAT, REQUEST))
    assert "Paris" not in text
    assert said(server.call("POST", CHAT, REQUEST | {"n": 2})) == [text, text]
    assert server.call("POST", "/v1/messages", REQUEST).json["content"][0]["text"] == text
    shared = {name: REQUEST[name] for name in ("model", "temperature", "vllm_xargs")}
    response = server.call("POST", "/v1/responses", shared | {"input": REQUEST["messages"], "max_output_tokens": 16})
    assert response.json["output"][0]["content"][0]["text"] == text
    prompt = server.call("POST", "/tokenize", REQUEST).json["tokens"]
    assert server.post(TEXT, prompt=prompt, **shared).json["choices"][0]["text"] == text
    with server.sdk() as sdk:
        lines = [line("good", url=CHAT, **REQUEST), line("bad", url=CHAT, **REQUEST | {"vllm_xargs": {"x": 1}})]
        batch = ended(sdk, submit(sdk, lines, CHAT))
        assert read(sdk, batch.output_file_id)[0]["response"]["body"]["choices"][0]["message"]["content"] == text
        assert read(sdk, batch.error_file_id)[0]["response"]["status_code"] == 400


def test_a_document_stays_valid_and_keeps_the_keys_that_a_processor_bans(server):
    city = {"enum": ["Paris", "Lyon"]}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"], "additionalProperties": False}
    request = REQUEST | {"structured_outputs": {"json": schema}, "max_tokens": 24}
    assert json.loads(said(server.call("POST", CHAT, request | {"vllm_xargs": {}}))[0]) == {"city": "Paris"}
    request["vllm_xargs"] = {"banned_words": ["Paris", "Par", "Pa", "P", "city"]}
    for fields in ({}, {"logprobs": True}):
        assert json.loads(said(server.call("POST", CHAT, request | fields))[0]) == {"city": "Lyon"}


@pytest.mark.parametrize(
    ("xargs", "param", "cause"),
    [
        ({"banned": ["a"]}, "vllm_xargs.banned", "take after_tokens, banned_words or fault"),
        ({"banned_words": "Paris"}, "vllm_xargs.banned_words", "an array of at most 100 items"),
        ({"banned_words": ["a", ""]}, "vllm_xargs.banned_words[1]", "a string of 1 to 40 characters"),
        ({"banned_words": [" a"]}, "vllm_xargs", "In vllm_xargs, ' a' is not a word that can be banned."),
        ({"after_tokens": 1}, "vllm_xargs.fault", "is required"),
        (dict.fromkeys(map(str, range(65)), 1), "vllm_xargs", "at most 64"),
        ([1], "vllm_xargs", "an object"),
    ],
)
def test_bad_arguments_get_a_400_before_a_stream_and_leave_no_record(server, xargs, param, cause):
    records = server.records()
    reply = server.post(CHAT, vllm_xargs=xargs, stream=True)
    assert (reply.status, reply.json["error"]["param"]) == (400, param)
    assert cause in reply.json["error"]["message"]
    assert server.records() == records


def test_each_failure_has_its_error_and_its_bill_and_leaves_a_neighbour_alone(server):
    expected = said(server.call("POST", CHAT, REQUEST))
    faults = {
        "prepare": (500, "internal_error", None),
        "raise": (500, "logits_processor_failed", ("failed", 0)),
        "nan": (500, "logits_processor_failed", ("failed", 0)),
        "-inf": (400, "no_token_left", ("cancelled", 2)),
    }
    with ThreadPoolExecutor(5) as pool:
        neighbour = pool.submit(server.call, "POST", CHAT, REQUEST)
        replies = list(pool.map(lambda fault: server.post(CHAT, vllm_xargs={"fault": fault}, min_tokens=5), faults))
    bills = {record["request_id"]: (record["outcome"], record["completion_tokens"]) for record in server.records()}
    found = [(each.status, each.json["error"]["code"], bills.get(each.headers["x-request-id"])) for each in replies]
    assert found == list(faults.values())
    assert not any("secret" in reply.text for reply in replies)
    assert said(neighbour.result()) == expected


@pytest.mark.parametrize(("fault", "code"), [("-inf", "no_token_left"), ("raise", "logits_processor_failed")])
def test_a_failing_stream_gets_all_the_text_before_the_failure(server, fault, code):
    """Text that may begin a stop string comes with the failure, as do drafts that were accepted in its step."""
    request = {"prompt": "one two three four five six", "temperature": 0}
    expected = server.post(TEXT, max_tokens=4, **request).json["choices"][0]["text"]
    failing = {"vllm_xargs": {"fault": fault, "after_tokens": 4}, "stop": [expected + "#"]}
    *chunks, last = server.post(TEXT, max_tokens=20, stream=True, **request, **failing).events
    assert [(chunk["choices"][0]["text"], chunk["choices"][0]["finish_reason"]) for chunk in chunks] == [
        (expected, None)
    ]
    assert last["error"]["code"] == code


def test_a_processor_that_is_always_on_gets_each_sampled_token_and_shows_in_a_profile(server):
    counting, engine = sys.modules["other_processors"].Counting, server.gateway.engine_client.engine
    counting.rows = 0
    engine.start_profile()
    assert server.post(TEXT, max_tokens=3, ignore_eos=True).status == 200
    assert server.post(TEXT, max_tokens=0, echo=True).status == 200
    trace = json.loads(b"".join(engine.stop_profile().result(10)))
    assert counting.rows == 3
    assert [call["name"] for call in slices(trace, "logits_processor")] == ["other_processors:Counting"] * 3


def test_a_server_with_no_processor_refuses_arguments(live):
    assert live.post(CHAT, vllm_xargs={}).status == 200
    error = live.post(CHAT, vllm_xargs={"a": 1}).json["error"]
    assert (error["code"], error["param"]) == ("unsupported_parameter", "vllm_xargs")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("my_processors.BannedWords", "write it as module:Class"),
        ("./my_processors.py:BannedWords", "write it as module:Class"),
        ("a:B, a:B", "listed twice"),
        ("nowhere.inner:B", "there is no module nowhere.inner; install it, or set PYTHONPATH"),
        ("needy_processors:B", "No module named 'no_such_library'"),
        ("my_processors:Banned", "my_processors.py has no class Banned"),
        ("my_processors:Word", "not a subclass of fairlane.logits_processors.LogitsProcessor"),
        ("other_processors:Unfinished", "does not define apply"),
        ("other_processors:Unusable", "no request could use it"),
        ("other_processors:Untyped", "not a subclass of msgspec.Struct"),
        ("other_processors:Ambiguous", "cannot be read from JSON"),
        ("other_processors:Failing,other_processors:Twin", "also has the argument after_tokens"),
        ("other_processors:Broken", "failed to start for the model m: KeyError"),
    ],
)
def test_a_processor_that_cannot_be_installed_stops_the_start_with_its_cause(modules, names, cause):
    def install():
        settings = load_settings({"logits_processors": names}, {}, None, {})
        LogitsProcessors(import_processors(settings.logits_processors), Model("m", None, 9, frozenset(), "cpu"))

    with pytest.raises(StartupError, match=re.escape(cause)):
        install()
