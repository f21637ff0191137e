import pytest
from click.testing import CliRunner

from fairlane.cli import main
from fairlane.errors import StartupError
from fairlane.tenancy.store_api import StoreUnavailable
from fairlane.tenancy.stores.redis.ledger import RedisLedger
from fairlane.tenancy.stores.redis.store import RedisStore
from tests.support.live import TEXT, serving

QUERIES = (
    "/tenants?deleted=true&used=true",
    "/tenants/acme/keys",
    "/tenants/acme/usage?group_by=hour,key,tier",
    "/tenants/gone/usage",
)


def move(folder, url):
    return CliRunner().invoke(
        main, ["move-to-redis", "--data-dir", str(folder), "--redis-url", url], catch_exceptions=False
    )


def everything(live):
    rows = [*live.records(), *live.admin("GET", "/audit").json["data"]]
    return [live.admin("GET", path).json for path in QUERIES], [row | {"cursor": None} for row in rows]


def test_tenants_keys_and_ledger_arrive_intact_even_after_an_interrupted_move(
    tmp_path, smollm_encoder, redis_server, monkeypatch
):
    with serving(tmp_path, smollm_encoder, admin_key=None) as old:
        key = old.new_tenant(
            "acme", limits={"tokens_per_month": 999}, prices={"default": {"input": "0.1", "output": "0.3"}}
        )
        gone = old.new_tenant("gone")
        for each in (key, gone, key, key):
            old.post(TEXT, key=each)
        old.admin("DELETE", "/tenants/gone")
        assert "another server" in move(tmp_path, redis_server.url).output
        record = "'req_old', 'acme', 'k', 'm', 'flex', '', 'cancelled', 50, 16, 7, 1e12, 1e12"
        old.execute(f"INSERT INTO ledger VALUES (0, {record}, NULL, '', '')")
        documents, rows = everything(old)

    async def fail(ledger, records):
        await import_records(ledger, records[:2])
        raise StoreUnavailable("it went away")

    with monkeypatch.context() as patch:
        import_records = RedisLedger.import_records
        patch.setattr(RedisLedger, "import_records", fail)
        assert "can be run again" in move(tmp_path, redis_server.url).output
    with pytest.raises(StartupError, match="has not finished"):
        RedisStore(redis_server.url)
    assert "Moved 3 tenants and 5 ledger records" in move(tmp_path, redis_server.url).output
    with serving(tmp_path / "new", smollm_encoder, admin_key=None, redis_url=redis_server.url) as new:
        new.admin_key = old.admin_key
        moved_documents, (oldest, *moved_rows, last) = everything(new)
        assert (moved_documents, moved_rows, last["action"]) == (documents, rows, "move_to_redis")
        assert (oldest["request_id"], oldest["finished_at"]) == ("req_old", "2001-09-09T01:46:40.000Z")
        assert [new.post(TEXT, key=each).status for each in (key, gone)] == [200, 401]
        assert new.call("GET", "/v1/usage", key=key).json["remaining"]["tokens_per_month"] == 999 - 4 * 7
        assert "has Fairlane's data already" in move(tmp_path, redis_server.url).output
        assert len(new.records()) == 6
