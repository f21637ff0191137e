import json
import subprocess

import pytest
from click.testing import CliRunner

from fairlane.cli import main
from tests.support import program
from tests.support.live import TEXT, serving


def invoke(*arguments, **environment):
    return CliRunner().invoke(main, list(map(str, arguments)), env=environment, catch_exceptions=False)


def test_a_tenant_is_created_changed_billed_and_deleted(live, fairlane):
    prices = '{"default": {"input": 0.1, "output": 0.3}}'
    fairlane(
        "tenants", "create", "acme", "--weight", 2, "--tokens-per-day", 99, "--max-concurrent", 3, "--prices", prices
    )
    changed = json.loads(fairlane("tenants", "update", "acme", "--max-concurrent", "none", "--tokens-per-month", 0))
    assert (changed["weight"], list(changed["limits"].values())) == (2, [None, None, None, 99, 0, None, None, None])
    fairlane("tenants", "update", "acme", "--tokens-per-month", "none", "--resume")
    old = json.loads(fairlane("keys", "create", "acme", "--name", "ci", "--expires-in-days", 1))
    new = json.loads(fairlane("keys", "rotate", "acme", old["id"]))
    assert json.loads(fairlane("keys", "list", "acme"))["data"][0]["expires_at"] == old["expires_at"]
    assert [live.post(TEXT, key=made["key"]).status for made in (old, new)] == [401, 200]
    fairlane("keys", "revoke", "acme", new["id"])
    fairlane("tenants", "delete", "acme", "--yes")
    assert [tenant["id"] for tenant in json.loads(fairlane("tenants", "list"))["data"]] == ["default"]
    assert fairlane("usage", "--csv", "--group-by", "tier").splitlines() == [
        "tenant,tier,requests,prompt_tokens,cached_tokens,completion_tokens,cost,unpriced_requests,"
        "from_inclusive,to_exclusive",
        "acme,default,1,1,0,6,0.0000019,0,,",
    ]
    assert json.loads(fairlane("usage", "acme", "--records"))["key"] == new["id"]
    assert json.loads(fairlane("tenants", "audit").splitlines()[-1])["action"] == "tenant.delete"


def test_mistakes_are_explained(live, fairlane):
    assert "no tenant 'nobody'" in fairlane("tenants", "show", "nobody", fails=True)
    assert "whole number" in fairlane("tenants", "create", "a", "--tokens-per-day", "lots", fails=True)
    assert "--records" in fairlane("usage", "--after", "3", fails=True)
    assert "not a valid id" in fairlane("keys", "revoke", "default", "..", fails=True)
    assert "cannot reach" not in fairlane("tenants", "update", "default", "--weight", "nan", fails=True)
    assert "set FAIRLANE_ADMIN_KEY" in invoke("tenants", "list", FAIRLANE_ADMIN_KEY="").output
    assert "pass --url" in invoke("tenants", "list", "--url", "nonsense", FAIRLANE_ADMIN_KEY="k").output


def test_a_lost_admin_key_is_reset_from_the_machine_while_the_server_runs(redis_url, start):
    live = start(admin_key=None)
    where = ["--redis-url", redis_url] if redis_url else ["--data-dir", live.folder]
    new_key = invoke("keys", "reset-admin", *where).stdout.strip()
    assert [live.call("GET", "/admin/status", key=key).status for key in (live.admin_key, new_key)] == [401, 200]


def test_a_backup_of_a_running_server_restores_intact(tmp_path_factory, smollm_encoder, live):
    copy, folder = tmp_path_factory.mktemp("backups") / "copy.db", tmp_path_factory.mktemp("restored")
    live.post(TEXT)
    assert invoke("backup", copy, "--data-dir", live.folder).exit_code == 0
    live.post(TEXT)
    assert "exists already" in invoke("backup", copy, "--data-dir", live.folder).output
    assert "another server" in invoke("restore", copy, "--data-dir", live.folder).output
    with serving(folder, smollm_encoder):
        pass
    assert "before-restore" in invoke("restore", copy, "--data-dir", folder).output
    (damaged := copy.with_name("cut.db")).write_bytes(copy.read_bytes()[:9000])
    assert "cannot copy" in invoke("restore", damaged, "--data-dir", folder).output
    with serving(folder, smollm_encoder) as restored:
        assert restored.records() == live.records()[:1]
        reply = restored.post(TEXT, key=live.key)
        exported = restored.admin("GET", f"/ledger?after={live.records()[-1]['cursor']}").json["data"]
        assert [record["request_id"] for record in exported] == [reply.headers["x-request-id"]]
        assert restored.admin("GET", "/audit").json["data"][-1]["action"] == "restore"


def test_a_servers_certificate_is_trusted_once_ssl_cert_file_names_it(start, tmp_path):
    chain = str(tmp_path / "chain.pem")
    key = str(tmp_path / "key.pem")
    subject = ("-subj", "/CN=fairlane", "-addext", "subjectAltName=IP:127.0.0.1")
    openssl = [program("openssl"), "req", "-x509", *subject, "-newkey", "rsa:2048", "-nodes"]
    subprocess.run([*openssl, "-keyout", key, "-out", chain], check=True, capture_output=True)
    live = start(ssl_certfile=chain, ssl_keyfile=key)
    command = ("tenants", "list", "--url", f"https://127.0.0.1:{live.port}")
    assert "set SSL_CERT_FILE" in invoke(*command, FAIRLANE_ADMIN_KEY=live.admin_key).output
    assert '"default"' in invoke(*command, FAIRLANE_ADMIN_KEY=live.admin_key, SSL_CERT_FILE=chain).output


@pytest.mark.parametrize("variable", ["FAIRLANE_ADMIN_KEY", "FAIRLANE_METRICS_KEY"])
def test_a_key_under_sixteen_characters_is_refused_before_anything_is_created(tmp_path, variable):
    result = invoke("serve", tmp_path / "no model", "--port", 0, "--data-dir", tmp_path, **{variable: "x" * 15})
    assert f"{variable} is shorter than 16 characters" in result.output
    assert not list(tmp_path.iterdir())
