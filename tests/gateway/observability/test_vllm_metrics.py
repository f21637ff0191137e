from contextlib import ExitStack

from prometheus_client.parser import text_string_to_metric_families

from tests.support import wait_until
from tests.support.live import METRICS_KEY, TEXT


def samples(reply):
    assert reply.status == 200
    return {s.name: (s.labels, s.value) for f in text_string_to_metric_families(reply.text) for s in f.samples}


def test_an_endpoint_picker_reads_the_load_with_no_key_and_nothing_else(start):
    live = start(rows=1, picker_metrics=True, served_model_name="test-model")
    live.runner.hold()
    with ExitStack() as connections:
        for _ in range(3):
            connections.enter_context(live.connect(live.raw_request(TEXT, max_tokens=1000, ignore_eos=True)))
        wait_until(lambda: live.runner.gate.release() or live.engine.stats.waiting == 2)
        found = samples(live.call("GET", "/metrics/vllm", key=""))
        waited_s = live.metric("queue_wait_seconds_total")
        wait_until(lambda: live.runner.gate.release() or live.metric("queue_wait_seconds_total") > waited_s)
        assert live.metric("queue_departures_total") == 1
        live.runner.let_go()
    model = {"model_name": "test-model"}
    assert 0 < found.pop("vllm:kv_cache_usage_perc")[1] < 1
    assert found == {
        "vllm:num_requests_running": (model, 1),
        "vllm:num_requests_waiting": (model, 2),
        "vllm:cache_config_info": ({"block_size": "16", "num_gpu_blocks": "1024"}, 1),
    }


def test_by_default_the_gauges_need_the_metrics_key(live):
    assert [live.call("GET", path, key="").status for path in ("/metrics/vllm", "/metrics")] == [404, 401]
    assert "vllm:num_requests_waiting" in samples(live.call("GET", "/metrics", key=METRICS_KEY))
