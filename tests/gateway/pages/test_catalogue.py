"""Models and aliases in the console, and adapters on both pages."""

from copy import copy

from playwright.sync_api import expect

from tests.support import wait_until
from tests.support.browser import dialog_error, fact, field, press, refresh, row, save, submit, visit
from tests.support.live import CHAT
from tests.support.peft_files import marked_adapter, upload


def load(live, name):
    live.admin("POST", "/models", {"model": name})
    wait_until(lambda: live.admin("GET", f"/models/{name}").json["status"] == "ready")


def adapters_key(live):
    return live.admin("POST", "/tenants/acme/keys", {"scopes": ["inference", "usage", "adapters"]}).json["key"]


def choose_files(page, files):
    for label, content in (("Config", files.config), ("Weights", files.weights)):
        field(page, label).set_input_files({"name": "file", "mimeType": "application/octet-stream", "buffer": content})


def test_an_operator_loads_and_unloads_a_model_and_sees_why_a_load_failed(live, console):
    page = console("/models")
    models = page.locator("div.card").first
    live.loader.gate.clear()
    press(page, "Load a model")
    save(page, "Load model", {"Model": "any", "Name for clients": "org/large", "Context, in tokens": "1k"})
    expect(row(models, "org/large")).to_contain_text("Loading")
    live.loader.gate.set()
    expect(row(models, "org/large")).to_contain_text("Ready")
    expect(row(models, "org/large")).to_contain_text("1,000")

    press(page, "Load a model")
    submit(page, "Load model", {"Model": "missing", "Name for clients": "org/large"})
    expect(dialog_error(page)).to_contain_text("Choose another name")
    save(page, "Load model", {"Name for clients": ""})
    expect(row(page, "missing")).to_contain_text("there is no such model")
    press(row(page, "missing"), "Clear")
    save(page, "Clear entry")
    press(row(models, "org/large"), "Unload")
    save(page, "Unload model")
    expect(models.locator("tbody tr")).to_have_count(1)
    assert live.post(CHAT, model="org/large").status == 404


def test_an_operator_sets_an_alias_and_reads_its_shadow_report(live, console):
    load(live, "large")
    page = console("/models")
    press(page, "New alias")
    weights = {"Name": "chat", "Weight 1": "95", "Model 2": "large", "Weight 2": "5"}
    save(page, "Create alias", weights | {"Shadow model": "large"})
    alias = page.get_by_role("region", name="Alias chat")
    expect(row(alias, "test-model")).to_contain_text("95%")
    assert live.post(CHAT, model="chat").status == 200
    expect(fact(page, "Copies")).to_have_text("1 compared, 0 dropped, 0 failed")
    expect(fact(page, "Same reply")).to_have_text("100%")

    press(alias, "Edit")
    submit(page, "Save", {"Most prompt tokens 1": "100", "Fewest prompt tokens 2": "200", "Percent of requests": "7"})
    expect(dialog_error(page)).to_contain_text("Close that gap")
    save(page, "Save", {"Fewest prompt tokens 2": "101"})
    expect(row(alias, "large")).to_contain_text("101 tokens or more")
    stored = live.admin("GET", "/aliases/chat").json
    assert stored["shadow"] == {"model": "large", "share": 0.07}
    assert stored["targets"] == [
        {"model": "test-model", "weight": 95, "max_prompt_tokens": 100},
        {"model": "large", "weight": 5, "min_prompt_tokens": 101},
    ]

    press(page, "New alias")
    submit(page, "Create alias", {"Name": "chat"})
    expect(dialog_error(page)).to_contain_text("Edit that one")
    press(page, "Close")
    press(alias, "Delete")
    save(page, "Delete alias")
    expect(alias).to_have_count(0)


def test_a_viewer_sees_models_aliases_and_adapters_and_can_change_none(live, console):
    live.admin("PUT", "/aliases/chat", {"targets": [{"model": "test-model"}]})
    upload(live, "support", marked_adapter(), key=adapters_key(live))
    page = console("/models", live.admin("POST", "/keys", {"name": "viewer", "role": "viewer"}).json["key"])
    expect(page.get_by_role("region", name="Alias chat")).to_be_visible()
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
    visit(page, "/tenants/acme/adapters")
    expect(row(page, "support")).to_contain_text("test-model")
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)


def test_a_tenant_uploads_an_adapter_and_chats_with_it_and_either_side_deletes_one(live, portal, console):
    live.admin("PUT", "/aliases/chat", {"targets": [{"model": "test-model"}]})
    page = portal("/adapters", key := adapters_key(live))
    press(page, "Upload adapter")
    expect(field(page, "Base model").locator("option")).to_have_text(["test-model"])
    submit(page, "Upload", {"Name": "support"})
    expect(dialog_error(page).first).to_have_text("Choose a file.")
    choose_files(page, marked_adapter().with_options(use_dora=True))
    submit(page, "Upload")
    expect(dialog_error(page)).to_contain_text("use_dora (DoRA) is not supported")
    choose_files(page, marked_adapter(rank=6))
    save(page, "Upload")
    expect(row(page, "support").locator("[data-label=Rank]")).to_have_text("6")

    visit(page, "/playground")
    page.get_by_label("Model").select_option(label="support (on test-model)")
    page.get_by_label("Message").fill("Hello")
    press(page, "Send")
    page.get_by_role("link", name="Details").click()
    expect(fact(page, "Adapter")).to_have_text("support")

    upload(live, "other", marked_adapter(), key=key)
    visit(page, "/adapters")
    for each, name in ((page, "support"), (console("/tenants/acme/adapters"), "other")):
        press(row(each, name), "Delete")
        save(each, "Delete adapter")
        expect(row(each, name)).to_have_count(0)
    refresh(page)
    expect(page.get_by_text("There are no adapters yet.")).to_be_visible()


def test_the_playground_offers_only_models_that_can_chat(live, portal):
    live.loader.encoder = copy(live.loader.encoder)
    live.loader.encoder.template = None
    load(live, "plain-text")
    expect(portal("/playground").get_by_label("Model").locator("option")).to_have_text(["test-model"])
    key = live.admin("POST", "/tenants/acme/keys", {"models": ["plain-text"]}).json["key"]
    expect(portal("/playground", key).get_by_role("alert")).to_contain_text("can chat")


def test_an_operator_changes_a_models_steps_and_puts_them_back(live, console):
    page = console("/models")
    steps = page.get_by_role("region", name="Steps")
    press(steps, "Change")
    submit(page, "Save", {"Sequences a step": "9"})
    expect(page.get_by_role("dialog")).to_contain_text("must be from 1 to 4")
    save(page, "Save", {"Sequences a step": "2"})
    expect(steps).to_contain_text("4 at the start")
    assert live.admin("GET", "/settings").json["overrides"] == {"test-model": {"max_num_seqs": 2}}
    press(steps, "Put all back")
    save(page, "Put back")
    expect(steps).not_to_contain_text("at the start")
    assert live.admin("GET", "/settings").json["overrides"] == {}
