from pathlib import Path

import click
import msgspec
import pytest
from click.testing import CliRunner

from fairlane.cli import main
from fairlane.cli.options import with_settings
from fairlane.config import Settings, flag, load_settings, settings_for
from fairlane.errors import StartupError


def from_file(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "settings.toml").write_bytes(text.encode(encoding))
    return load_settings({}, {}, path)


def test_a_flag_overrides_a_variable_which_overrides_the_file(tmp_path):
    (path := tmp_path / "settings.toml").write_text("port = 1\nthreads = 1\nblock-size = 1\n")
    environment = {"FAIRLANE_PORT": "2", "FAIRLANE_THREADS": "2", "FAIRLANE_BLOCK_SIZE": ""}
    settings = load_settings({"port": "3", "threads": None}, environment, path)
    assert (settings.port, settings.threads, settings.block_size) == (3, 2, 1)


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("1.5 GiB", 3 << 29), ("2gb", 2 * 10**9), ("99", 99), ("1,024MiB", 1 << 30)],
)
def test_sizes_take_units(text, size):
    assert load_settings({"kv_cache_memory": text}, {}, None).kv_cache_memory == size


@pytest.mark.parametrize(
    ("text", "origins"),
    [
        ("HTTPS://App.Example.com/, http://localhost:3000,", ("https://app.example.com", "http://localhost:3000")),
        ("https://a.example:443,https://a.example,http://[::1]:80", ("https://a.example", "http://[::1]")),
        ("https://bücher.example,tauri://localhost", ("https://xn--bcher-kva.example", "tauri://localhost")),
        ("https://a.example, *", ("*",)),
        ("", ()),
    ],
)
def test_origins_are_spelt_as_browsers_send_them(tmp_path, text, origins):
    assert load_settings({"allowed_origins": text}, {}, None).allowed_origins == origins
    assert from_file(tmp_path, f"allowed_origins = {text.split(',')}").allowed_origins == origins


@pytest.mark.parametrize(
    "text", ["example.com", "localhost:3000", "https://a.example/app", "https://*.example", "http://a:70000", "null"]
)
def test_text_that_no_browser_sends_as_its_origin_is_refused(text):
    with pytest.raises(StartupError, match=r"--allowed-origins: .* is not an origin"):
        load_settings({"allowed_origins": text}, {}, None)


@pytest.mark.parametrize(
    ("name", "items"),
    [
        ("logits_processors", ["a:A", "b:B", "c:C"]),
        ("allowed_origins", ["https://a.example", "https://b.example", "https://c.example"]),
        ("extra_models", ["org/a", "org/b", "org/c"]),
    ],
)
def test_a_lists_flag_may_be_repeated(name, items):
    found = []
    command = click.command()(with_settings(name)(lambda settings: found.append(getattr(settings, name))))
    option = "--" + name.replace("_", "-")
    for arguments in ([option, ",".join(items)], [option, items[0], option, ",".join(items[1:])], []):
        command.main(arguments, standalone_mode=False)
    assert [len(each) for each in found] == [3, 3, 0]
    assert found[0] == found[1]


def test_text_that_looks_like_another_type_stays_text():
    assert [load_settings({"served_model_name": name}, {}, None).model_name for name in ("7", "null")] == ["7", "null"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_means_the_same(tmp_path, encoding):
    assert from_file(tmp_path, '\r\nport = 9\r\nmodel = "é"\r\n', encoding) == Settings(port=9, model="é")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_num_seq = 3", "did you mean max_num_seqs"),
        ("port = 70000", "port: 70000 is not valid; give a whole number from 0 to 65535$"),
        ("port = ", "not valid TOML"),
        ("port = 1\nport = 2", "not valid TOML: Cannot overwrite"),
        ("device = cpu", 'line 1 has text with no quotes; write device = "..."$'),
        ("revision = 1.10", "1.10 is a number, and text is needed; put it in quotes"),
        ("kv_cache_memory = '1.500GB'", "write 1500 or 1.5$"),
        ("[prices.default]\ninput = 0,5\noutput = 1", "input, output and optionally cached"),
        ("otlp_traces_endpoint = 'me:secret@localhost:4318'", "otlp_traces_endpoint: give an http or https URL"),
        ("dtype = 'int4'", "give one of auto, bfloat16, float16, float32$"),
        ("kv_cache_memory = 'lots'", "like 512MiB"),
        ("block_size = 1\nblock-size = 2", "set twice"),
        (
            "gpu_memory_utilization = 90",
            "gpu_memory_utilization: 90 is not valid; give a number above 0 and at most 1$",
        ),
        ("quantization = 'int3'", "give one of fp8, int4, int8$"),
        ("request_log = 'maybe'", "give true or false$"),
        ("host = ''", "give text that is not empty$"),
        ("max_model_len = 1", "give a whole number of at least 2$"),
        ("shutdown_delay = -1", "give a number from 0 to 86400$"),
        ('ssl_keyfile = "k"', "needs --ssl-certfile"),
        ('admin_key = "k"', "set the variable FAIRLANE_ADMIN_KEY instead"),
        ("[prices.bach]", r"by tier \(priority, default, flex, batch\)"),
        ("admin_port = 8000", "must differ from --port"),
        ("speculative = 'draft'", "--speculative draft needs --draft-model"),
        ("draft_model = 'small'\nspeculative = 'off'", "--draft-model is not used with --speculative off"),
        ("[prices.default]\ninput = -1\noutput = 1", "input, output and optionally cached, from 0 to"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, message):
    with pytest.raises(StartupError, match=message):
        from_file(tmp_path, text)


def from_each_source(tmp_path, name, text):
    """Ways to load a flag, a variable, and a key of the file with and without quotes."""
    return [
        lambda: load_settings({name: text}, {}, None),
        lambda: load_settings({}, {f"FAIRLANE_{name.upper()}": text}, None),
        lambda: from_file(tmp_path, f'{name} = "{text}"'),
        lambda: from_file(tmp_path, f"{name} = {text}"),
        lambda: from_file(tmp_path, f"port = 1\n{name}={text}  # why\nthreads = 1"),
    ]


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        *[("default_tokens_per_month", text, 10**6) for text in ["1,000,000", "1_000_000", "1 000 000", "1.000.000"]],
        ("default_tokens_per_month", "1e6", 10**6),
        ("default_tokens_per_month", "500.0", 500),
        ("slo_ttft_ms", "2,000", 2000.0),
        ("grammar_timeout", "2.125", 2.125),
        ("max_slowdown", "1.500", 1.5),
        ("gpu_memory_utilization", "0.900", 0.9),
        ("max_body_size", "1,000,000", 10**6),
        ("max_body_size", "1e6", 10**6),
        ("request_log", "False", False),
        ("redis_accept_data_loss", "TRUE", True),
    ],
)
def test_a_value_is_read_as_people_type_it(tmp_path, name, text, value):
    assert {getattr(load(), name) for load in from_each_source(tmp_path, name, text)} == {value}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("default_tokens_per_month", "500.000", "'500.000' is ambiguous, .* write 500000 or 500$"),
        ("default_tokens_per_month", "1,5", "decimal comma"),
        ("default_tokens_per_month", "1.5", "has a fraction"),
        ("slo_ttft_ms", "2.000", "is ambiguous"),
        ("max_body_size", "500.000", "is ambiguous"),
        ("gpu_memory_utilization", "0,9", "write 0.9$"),
        ("step_timeout", "nan", "give a number above 0"),
    ],
)
def test_an_ambiguous_number_is_refused_with_its_cause(tmp_path, name, text, message):
    for load in from_each_source(tmp_path, name, text):
        with pytest.raises(StartupError, match=message):
            load()


def test_choices_booleans_and_keys_take_any_letter_case_and_text_keeps_its_own(tmp_path):
    text = 'device = "CPU"\nQuantization = "Int8"\nrequest_log = "No"\nrevision = "V1"'
    assert from_file(tmp_path, text) == Settings(device="cpu", quantization="int8", request_log=False, revision="V1")


def test_no_break_spaces_from_a_web_page_count_as_spaces_outside_quotes(tmp_path):
    text = '_port_=_1_000_\nmodel_=_"a_b"_'.replace("_", "\u00a0")
    assert from_file(tmp_path, text) == Settings(port=1000, model="a\u00a0b")


def test_a_number_inside_a_string_of_the_file_is_left_alone(tmp_path):
    assert from_file(tmp_path, 'model = """\na = 1,000\n"""\nport = 1,000') == Settings(model="a = 1,000\n", port=1000)


def test_a_price_with_more_digits_than_a_float_keeps_them_all(tmp_path):
    price = "123456789.123456789012"
    in_file = from_file(tmp_path, f"[prices.Flex]\ninput = {price}\noutput = 2.500")
    in_flag = load_settings({"prices": f'{{"FLEX": {{"input": {price}, "output": 2.500}}}}'}, {}, None)
    assert in_file.prices["flex"].as_label() == in_flag.prices["flex"].as_label() == f"{price}/{price}/2.5"
    assert msgspec.json.decode(msgspec.json.encode(in_file), type=Settings) == in_file


def test_prices_are_exact_from_the_file_and_from_a_flag(tmp_path):
    in_file = from_file(tmp_path, "[prices.flex]\ninput = 0.1\noutput = '0.30'")
    in_flag = load_settings({"prices": '{"flex": {"input": 0.1, "output": 0.3}}'}, {}, None)
    assert in_file.prices["flex"].as_label() == in_flag.prices["flex"].as_label() == "0.1/0.1/0.3"


def test_a_misspelt_variable_is_pointed_out(caplog):
    load_settings({}, {"FAIRLANE_MAX_NUM_SEQ": "2", "FAIRLANE_ADMIN_KEY": "secret"}, None)
    assert caplog.messages == [
        "FAIRLANE_MAX_NUM_SEQ is not a setting, and is ignored; did you mean FAIRLANE_MAX_NUM_SEQS?"
    ]


def test_the_command_reports_a_mistake_without_a_traceback():
    result = CliRunner().invoke(main, ["serve", "--threads", "0"])
    assert (result.exit_code, result.output.startswith("Error: --threads: '0'")) == (1, True)


def test_every_setting_is_in_the_help_and_the_manual():
    shown = CliRunner().invoke(main, ["serve", "--help"]).output
    manual = (Path(__file__).parents[1] / "docs" / "settings.md").read_text()
    for field in msgspec.structs.fields(Settings)[1:]:
        assert flag(field.name) in manual
        assert flag(field.name) + " " in shown


def test_every_option_of_every_command_has_help():
    commands = [main]
    for command in commands:
        commands += getattr(command, "commands", {}).values()
        assert [each.name for each in command.params if isinstance(each, click.Option) and not each.help] == []


def test_further_models_come_from_a_list_or_from_tables(tmp_path):
    listed = load_settings({"model": "a", "extra_models": " org/b , c,"}, {}, None)
    assert list(listed.models_by_name()) == ["a", "org/b", "c"]
    assert from_file(tmp_path, 'model = "a"\nextra-models = ["org/b", "c"]') == listed
    tables = (
        '[[models]]\nmodel = "x"\nname = "one"\nquantization = "INT4"\n[[models]]\nmodel = "y"\nmax-model-len = "4,096"'
    )
    settings = from_file(tmp_path, "max_num_seqs = 3\n" + tables)
    assert (settings.model, settings.model_name, settings.quantization) == ("x", "one", "int4")
    for_batch = load_settings({}, {}, tmp_path / "settings.toml", {"model": "y", "served_model_name": "y"})
    assert (list(for_batch.models_by_name()), for_batch.max_model_len) == (["y", "one"], 4096)
    further = settings_for(settings, *settings.extra_models)
    assert (further.model_name, further.quantization, further.max_model_len, further.max_num_seqs) == (
        "y",
        None,
        4096,
        3,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('model = "a"\nextra_models = "a"', "two models are named a"),
        ('[[models]]\nname = "a"', "needs `model`"),
        ('[[models]]\nmodel = "a"\nport = 1', "a model has no setting 'port'"),
        ('model = "a"\nextra_models = "b"\ntensor_parallel_size = 2', "serves one model"),
    ],
)
def test_further_models_that_cannot_be_served_are_refused(tmp_path, text, cause):
    with pytest.raises(StartupError, match=cause):
        from_file(tmp_path, text)
