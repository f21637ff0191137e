"""The container files. No image is built: their commands run here, and the rest is checked statically."""

import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import PurePath

import kubernetes_validate
import psutil
import pytest
import yaml
from msgspec.structs import replace

from fairlane.cli.serve import serve
from fairlane.config import Settings, load_settings
from fairlane.errors import StartupError
from fairlane.server import open_gateway
from tests.support import program, wait_until
from tests.support.haproxy import DEPLOY, haproxy
from tests.support.live import TEXT
from tests.support.machine import bound_by_permissions
from tests.support.process import COMMAND, clean_environment

STOP_OVERHEAD_S = 20  # for the last step, the error events and the ledger


def manifests():
    listed = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())["resources"]
    assert sorted(DEPLOY / name for name in listed) == sorted((DEPLOY / "kubernetes").iterdir())
    return [document for name in listed for document in yaml.safe_load_all((DEPLOY / name).read_text())]


def component(name, file):
    return list(yaml.safe_load_all((DEPLOY / "components" / name / file).read_text()))


def assert_stops_in_time(arguments, grace_s):
    flags = serve.make_context("serve", arguments[1:]).params
    settings = load_settings(flags, {}, None)
    assert (arguments[0], bool(settings.redis_url and settings.files_dir)) == ("serve", True)
    assert settings.shutdown_delay + settings.shutdown_timeout + STOP_OVERHEAD_S <= grace_s


@pytest.mark.parametrize(
    "document",
    manifests() + component("roles", "prefill.yaml"),
    ids=lambda each: f"{each['kind']} {each['metadata']['name']}",
)
def test_each_manifest_follows_the_kubernetes_schema(document):
    kubernetes_validate.validate(document, kubernetes_validate.latest_version(), strict=True)


def test_the_replicas_probes_exist_and_their_grace_covers_a_stop(live):
    pod = manifests()[0]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert_stops_in_time(container["args"], pod["terminationGracePeriodSeconds"])
    paths = [container[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "liveness", "readiness")]
    assert [live.call("GET", path, key="").status for path in paths] == [200] * 3


def test_the_compose_files_follow_their_schema_and_name_each_replica_to_haproxy():
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    subprocess.run([*command, "compose.yaml", "compose.roles.yaml"], cwd=DEPLOY, check=True)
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


def pod_of(name):
    (workload,) = (each for each in manifests() if (each["kind"], each["metadata"]["name"]) == ("StatefulSet", name))
    return workload["spec"]["template"]["spec"]


def compose_services():
    return yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]


def test_a_replicas_pod_insists_on_its_gpu_and_takes_as_many_threads_as_it_requests_cores():
    (container,) = pod_of("replica")["containers"]
    variables = {each["name"]: each.get("value") or each["valueFrom"] for each in container["env"]}
    assert variables["FAIRLANE_THREADS"] == {"resourceFieldRef": {"resource": "requests.cpu"}}
    settings = load_settings({}, variables | {"FAIRLANE_THREADS": container["resources"]["requests"]["cpu"]}, None)
    assert (settings.device, settings.threads) == ("cuda", 4)


def test_each_component_is_offered_and_lists_its_files():
    offered = re.findall(r"^#  - (\S+)", (DEPLOY / "kustomization.yaml").read_text(), re.MULTILINE)
    assert sorted(DEPLOY / name for name in offered) == sorted((DEPLOY / "components").iterdir())
    for folder in (DEPLOY / "components").iterdir():
        (listing,) = component(folder.name, "kustomization.yaml")
        patches = [patch["path"] for patch in listing["patches"] if "path" in patch]
        assert {"kustomization.yaml", *listing["resources"], *patches} == {file.name for file in folder.iterdir()}


def test_a_prefill_pod_differs_from_a_decode_pod_only_in_its_role_and_gets_no_tenants_requests(caplog):
    prefill = component("roles", "prefill.yaml")[0]["spec"]["template"]
    (patch,) = component("roles", "decode.yaml")[0]["spec"]["template"]["spec"]["containers"]
    decode = pod_of("replica")
    assert patch["name"] == decode["containers"][0]["name"]
    decode["containers"][0]["env"] += patch["env"]
    settings = []
    for pod in (prefill["spec"], decode):
        variables = {each["name"]: each.get("value", "4") for each in pod["containers"][0].pop("env")}
        settings.append(load_settings({"redis_url": "redis://redis"}, variables, None))
    assert prefill["spec"] == decode
    assert (settings[0].role, replace(settings[0], role="decode"), caplog.text) == ("prefill", settings[1], "")

    named = {(each["kind"], each["metadata"]["name"]): each["spec"] for each in manifests()}
    variables = named["Deployment", "haproxy"]["template"]["spec"]["containers"][0]["env"]
    service = {each["name"]: each["value"] for each in variables}["REPLICAS"].split(".")[0]
    labels = named["StatefulSet", "replica"]["template"]["metadata"]["labels"]
    assert named["Service", service]["selector"] == labels != prefill["metadata"]["labels"]
    (allowed,) = named["NetworkPolicy", "redis"]["ingress"][0]["from"][0]["podSelector"]["matchExpressions"]
    assert allowed["values"] == [labels["app"], prefill["metadata"]["labels"]["app"]]


def test_compose_gives_every_replica_a_role_and_keeps_the_prefill_replica_from_haproxy(caplog):
    services = yaml.safe_load((DEPLOY / "compose.roles.yaml").read_text())["services"]
    given = {"redis_url": "redis://redis"}
    roles = {name: load_settings(given, service["environment"], None).role for name, service in services.items()}
    addresses = (value for name, value in compose_services()["haproxy"]["environment"].items() if name != "LISTEN")
    assert roles == {address.removesuffix(":8000"): "decode" for address in addresses} | {"prefill": "prefill"}
    assert caplog.text == ""


@pytest.mark.parametrize("name", ["autoscaling", "prefill-autoscaling"])
def test_an_autoscalers_query_is_its_own_pods_mean_queue_wait(live, tmp_path, name):
    scaler = component(name, "scaling.yaml")[0]["spec"]
    query = scaler["triggers"][0]["metadata"]["query"]
    waited, departed = re.findall(r"fairlane:\w+", query)
    assert live.post(TEXT).status == 200
    assert live.metric(waited.removeprefix("fairlane:")) > 0
    assert live.metric(departed.removeprefix("fairlane:")) == 1
    own = scaler["scaleTargetRef"]["name"]
    steps = [(waited, own, 1, 90), (waited, own, 2, 30), (departed, own, 1, 20), (departed, own, 2, 20)]
    series = [
        {"series": f'{metric}{{namespace="fairlane", app="{app}", pod="{pod}"}}', "values": f"0+{step}x20"}
        for metric, app, pod, step in [*steps, (waited, "other", 3, 999)]
    ]
    check = {"expr": f"round({query}, 0.5)", "eval_time": "4m", "exp_samples": [{"labels": "{}", "value": 3}]}
    case = {"interval": "15s", "input_series": series, "promql_expr_test": [check]}
    (file := tmp_path / "query.yml").write_text(yaml.safe_dump({"tests": [case]}))
    subprocess.run([program("promtool"), "test", "rules", file], check=True)


def test_containers_keep_tritons_kernels_find_gkes_driver_and_have_shared_memory_for_nccl():
    variables = dict(re.findall(r"^ENV (\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE))
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    pod, replica = pod_of("replica"), compose_services()["replica-1"]
    mounts = {each["mountPath"]: each["name"] for each in pod["containers"][0]["volumeMounts"]}
    cache = str(PurePath(variables["TRITON_CACHE_DIR"]).parent)
    assert (mounts[cache], f"cache:{cache}" in replica["volumes"]) == ("cache", True)
    (shared,) = (each["emptyDir"] for each in pod["volumes"] if each["name"] == mounts["/dev/shm"])
    assert (shared, replica["shm_size"]) == ({"medium": "Memory", "sizeLimit": "1Gi"}, "1gb")


def test_the_redis_probes_fail_while_it_loads(redis_server):
    probe = pod_of("redis")["containers"][0]["readinessProbe"]["exec"]["command"]
    assert compose_services()["redis"]["healthcheck"]["test"] == ["CMD", *probe]

    def run_probe():
        command = [program(probe[0]), "-p", str(redis_server.port), *probe[1:]]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    redis_server.command("EVAL", "for n = 1, 5000 do redis.call('SET', n, n) end", 0)
    assert run_probe().returncode == 0
    redis_server.kill()
    redis_server.start("--key-load-delay", "500", wait=False)  # in microseconds
    assert wait_until(lambda: "LOADING" in (run := run_probe()).stdout and run).returncode != 0


@pytest.mark.parametrize("closed", ["", "tenants"])
def test_a_files_folder_that_this_user_cannot_write_is_named(tmp_path, closed):
    (tmp_path / closed).mkdir(exist_ok=True)
    (tmp_path / closed).chmod(0o555)
    script = "import pathlib; from fairlane.batches.folder import check_usable; check_usable(pathlib.Path.cwd())"
    command = bound_by_permissions(sys.executable, "-c", script)
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"cannot write in {tmp_path / closed}: Permission denied" in run.stderr


def test_a_files_folder_that_cannot_be_made_stops_the_start_before_the_model_is_sought(tmp_path):
    (tmp_path / "files").symlink_to(tmp_path / "not-mounted")
    with ExitStack() as resources, pytest.raises(StartupError, match=r"cannot write in .* choose another --files-dir"):
        open_gateway(Settings(model="./nowhere", device="cpu", data_dir=str(tmp_path)), resources)


def test_sigterm_ends_a_containers_first_process_while_it_loads(tmp_path):
    namespace = [program("unshare"), "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("this user may not make a PID namespace")
    os.mkfifo(stuck := tmp_path / "format")  # the start reads it, and so waits as it would for a download

    def open_once_read():
        with suppress(OSError):
            return os.open(stuck, os.O_WRONLY | os.O_NONBLOCK)

    flags = ["--port", "0", "--device", "cpu", "--data-dir", tmp_path, "--files-dir", tmp_path]
    command = [*namespace, *COMMAND, "serve", *flags]
    with subprocess.Popen(command, env=clean_environment()) as container, ExitStack() as resources:
        resources.callback(container.kill)
        resources.callback(os.close, wait_until(open_once_read, 120))
        (server,) = psutil.Process(container.pid).children()
        server.terminate()
        assert container.wait(30) == signal.SIGTERM


def impatient(folder, rule, time):
    """The project's configuration, with a fifth of a second for this rule's time."""
    text = (DEPLOY / "haproxy.cfg").read_text()
    assert f"{rule} {time}" in text
    (configuration := folder / "impatient.cfg").write_text(text.replace(f"{rule} {time}", f"{rule} 200ms"))
    return configuration


@pytest.mark.parametrize("piece_bytes", [100, 100_000], ids=["within its buffer", "beyond"])
def test_an_upload_through_haproxy_may_take_longer_than_its_headers_may(live, tmp_path, piece_bytes):
    part = '--b\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
    pieces = [part.format("purpose") + "batch\r\n" + part.format("file"), *["x" * piece_bytes] * 3, "\r\n--b--\r\n"]

    def slowly():
        for piece in pieces:
            yield piece.encode()
            time.sleep(0.2)

    headers = {"content-type": "multipart/form-data; boundary=b", "content-length": sum(map(len, pieces))}
    with haproxy([live] * 3, impatient(tmp_path, "timeout http-request", "10s")) as front:
        reply = front.call("POST", "/v1/files", slowly(), headers=headers)
    assert (reply.status, reply.json["bytes"]) == (200, 3 * piece_bytes)


def test_thousands_of_idle_connections_do_not_lock_tenants_out_of_haproxy(live):
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    if max_files < 10_000:
        pytest.skip("the limit of open files is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    with haproxy([live] * 3) as front, ExitStack() as idle:
        first, *_ = (idle.enter_context(front.connect()) for _ in range(4200))
        assert front.call("GET", "/v1/models").status == 200
        first.setblocking(False)
        with pytest.raises(BlockingIOError):  # so the tenant did not get in because these had timed out
            first.recv(1)


def test_a_crowded_haproxy_keeps_its_last_connections_for_new_addresses_and_those_that_have_shown_a_key(live, tmp_path):
    def connect(address):
        return connections.enter_context(socket.create_connection(("127.0.0.1", front.port), 30, (address, 0)))

    def is_served(address, path="/v1/models"):
        with suppress(ConnectionError):
            (connection := connect(address)).sendall(
                f"GET {path} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {live.key}\r\n\r\n".encode()
            )
            return connection.recv(12) == b"HTTP/1.1 200"
        return False

    crowded = tmp_path / "haproxy.cfg"
    crowded.write_text((DEPLOY / "haproxy.cfg").read_text().replace("fe_conn gt 8192", "fe_conn gt 10"))
    with haproxy([live] * 3, crowded) as front, ExitStack() as connections:
        assert [is_served("127.0.0.2", "/health") for _ in range(40)] == [True] * 32 + [False] * 8
        assert all(is_served("127.0.0.3") for _ in range(40))


def test_haproxys_own_errors_are_in_the_apis_format(live, tmp_path):
    with haproxy([live] * 3, impatient(tmp_path, "wait-for-body time", "10m")) as front:
        late = front.call("POST", "/v1/files", headers={"content-length": "1"})
        live.stop()
        unserved = front.call("GET", "/v1/models")
    assert (late.status, late.json["error"]["code"]) == (408, "request_timeout")
    assert (unserved.status, unserved.json["error"].keys()) == (503, {"message", "type", "param", "code"})
