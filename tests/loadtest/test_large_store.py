from loadtest.inside.console import pages
from loadtest.inside.large_store import LARGE_TENANT, fill


def test_a_server_opens_the_large_store_and_answers_every_page_that_is_timed(tmp_path, start):
    fill(tmp_path, tenants=12, records=100)
    live = start()
    assert {live.admin("GET", f"/{path}").status for paths in pages().values() for path in paths} == {200}
    assert live.admin("GET", f"/tenants/{LARGE_TENANT}/usage").json["requests"] == 91
