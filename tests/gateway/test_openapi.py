import pytest
from jsonschema import Draft202012Validator

import fairlane
from tests.support.live import CHAT, TEXT, serving


@pytest.fixture(scope="module")
def live(tmp_path_factory, smollm_encoder):
    with serving(tmp_path_factory.mktemp("data"), smollm_encoder) as live:
        yield live


@pytest.fixture(scope="module")
def description(live):
    return live.call("GET", "/openapi.json", key="").json


def test_the_version_needs_no_key(live):
    assert live.call("GET", "/version", key="").json == {"version": fairlane.__version__}


def test_each_route_that_reads_a_body_describes_it_and_no_admin_route_is_shown(description):
    paths = description["paths"]
    bodiless = [path for path, methods in paths.items() if "post" in methods and "requestBody" not in methods["post"]]
    assert all(path.endswith("/cancel") for path in bodiless), bodiless
    assert {CHAT, TEXT, "/tokenize", "/v1/files/{file_id}/content"} <= paths.keys()
    assert not any(path.startswith("/admin") for path in paths)


def test_the_schemas_are_json_schema(description):
    for schema in description["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    assert "\\\\A" not in str(description)


@pytest.mark.parametrize(
    ("fields", "is_valid"),
    [
        ({"temperature": 2}, True),
        ({"temperature": 2.5}, False),
        ({"colour": 1}, False),
        ({"messages": [{"role": "user", "content": "Hi", "colour": 1}]}, True),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}], "tool_choice": "none"}, False),
        ({"tools": [{"type": "function", "function": {"name": "a_b"}}], "tool_choice": "none"}, True),
    ],
    ids=str,
)
def test_the_description_and_the_server_agree_on_a_body(live, description, fields, is_valid):
    schema = description["paths"][CHAT]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator(schema | {"components": description["components"]})
    assert validator.is_valid(live.body(CHAT, **fields)) == is_valid
    assert live.post(CHAT, **fields).status == (200 if is_valid else 400)


def test_the_admin_routes_have_a_description_that_needs_an_admin_key(live):
    assert live.call("GET", "/admin/openapi.json").status == 401
    description = live.admin("GET", "/openapi.json").json
    paths = description["paths"]
    changes = [(path, each) for path, methods in paths.items() for name, each in methods.items() if name[0] == "p"]
    bodiless = {path.rpartition("/")[2] for path, operation in changes if "requestBody" not in operation}
    assert bodiless == {"cancel", "test", "rotate"}
    schema = paths["/admin/settings"]["patch"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator(schema | {"components": description["components"]})
    for body in ({"max_num_seqs": 2}, {"max_num_seqs": 0}, {"colour": 1}, {"max_num_seqs": None}):
        assert validator.is_valid(body) == (live.admin("PATCH", "/settings", body).status == 200)
