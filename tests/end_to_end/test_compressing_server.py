"""What a server with KV compression tells its callers and its log."""

import json

import pytest

from tests.support import contract, responses_api, wait_until
from tests.support.live import CHAT, TEXT
from tests.support.messages import MessagesClient
from tests.support.process import tiny_server_process

LONG, SHORT = "one two three four " * 40, "Hello"
CASES = pytest.mark.parametrize(("text", "method"), [(LONG, "snapkv"), (SHORT, None)], ids=["long", "short"])


@pytest.fixture(scope="module")
def server(tmp_path_factory, smollm_folder):
    flags = "--kv-compression", "snapkv", "--kv-compression-tokens", "64"
    with tiny_server_process(tmp_path_factory.mktemp("server"), smollm_folder, *flags) as made:
        yield made


def assert_says(document, method):
    assert document.get("kv_compression", "absent") == (method or "absent")


@CASES
@pytest.mark.parametrize("path", [CHAT, TEXT])
def test_a_completion_says_whether_it_was_compressed_and_is_billed_for_all_its_prompt(server, path, text, method):
    given = {"prompt": text} if path == TEXT else {"messages": [{"role": "user", "content": text}]}
    fields = given | {"max_tokens": 5, "n": 2, "seed": 1}
    reply = server.post(path, **fields)
    contract.check("CreateCompletionResponse" if path == TEXT else "CreateChatCompletionResponse", reply.json)
    assert_says(reply.json, method)
    prompt_tokens = server.call("POST", "/tokenize", {"model": server.model} | given).json["count"]
    assert reply.json["usage"]["prompt_tokens"] == server.records()[-1]["prompt_tokens"] == prompt_tokens
    for include_usage in (False, True):
        *_, last, _ = server.post(path, stream=True, stream_options={"include_usage": include_usage}, **fields).events
        assert_says(last, method)

    def logged():
        return [line for line in server.log.read_text().splitlines() if reply.headers["x-request-id"] in line]

    wait_until(logged)
    assert_says(json.loads(logged()[0]), method)


@CASES
@pytest.mark.parametrize("stream", [False, True])
def test_a_response_says_so_and_so_does_its_stored_copy(server, stream, text, method):
    response = responses_api.create(server, input=text, max_output_tokens=16, stream=stream)
    assert_says(response, method)
    assert_says(server.call("GET", f"/v1/responses/{response['id']}").json, method)


@CASES
def test_a_message_says_so(server, text, method):
    client, fields = MessagesClient(server), {"messages": [{"role": "user", "content": text}], "max_tokens": 5}
    assert_says(client.post(**fields).json, method)
    with client.sdk() as sdk:
        *_, message_delta, _ = sdk.messages.create(**client.body(stream=True, **fields))
    assert_says(message_delta.to_dict(), method)


def test_the_first_token_comes_from_the_whole_prompt(server):
    assert_says(server.post(TEXT, prompt=LONG, max_tokens=1).json, None)
