"""Static checks of the container files, which is all the checking that they get."""

import re
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from fairlane.cli.serve import serve
from fairlane.config import load_settings
from tests.support.haproxy import DEPLOY

STOP_OVERHEAD_S = 20  # for the last step, the error events and the ledger


def manifests():
    listed = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["resources"]
    assert sorted(DEPLOY / name for name in listed) == sorted((DEPLOY / "kubernetes").iterdir())
    return [document for name in listed for document in yaml.safe_load_all((DEPLOY / name).read_text())]


def assert_stops_in_time(arguments, grace_s):
    flags = serve.make_context("serve", arguments[1:]).params
    settings = load_settings(flags, {}, None)
    assert (arguments[0], bool(settings.redis_url and settings.files_dir)) == ("serve", True)
    assert settings.shutdown_delay + settings.shutdown_timeout + STOP_OVERHEAD_S <= grace_s


@pytest.mark.parametrize("document", manifests(), ids=lambda each: f"{each['kind']} {each['metadata']['name']}")
def test_each_manifest_follows_the_kubernetes_schema(document):
    kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)


def test_the_replicas_probes_exist_and_their_grace_covers_a_stop(live):
    pod = manifests()[0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert_stops_in_time(container["args"], pod["terminationGracePeriodSeconds"])
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert [live.call("GET", path, key="").status for path in paths] == [200] * 3


def test_the_compose_file_follows_its_schema_and_names_each_replica_to_haproxy():
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec", "compose.yaml"]
    subprocess.run(command, cwd=DEPLOY, check=True)
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    for variable in re.findall(r"REPLICA_\d+", (DEPLOY / "haproxy.cfg").read_text()):
        replica = services[services["haproxy"]["environment"][variable].removesuffix(":8000")]
        assert_stops_in_time(replica["command"], int(replica["stop_grace_period"].removesuffix("s")))


def test_the_dockerfile_copies_what_exists_and_sets_real_settings(caplog):
    text = (DEPLOY / "Dockerfile").read_text()
    sources = [name for names in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for name in names.split()]
    allowed = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    assert [name for name in sources if (DEPLOY.parent / name).exists() and f"!{name}" in allowed] == sources != []
    settings = load_settings({}, dict(re.findall(r"(FAIRLANE_\w+)=(\S+)", text)), None)
    assert (settings.host, f"EXPOSE {settings.port}" in text, caplog.text) == ("0.0.0.0", True, "")
