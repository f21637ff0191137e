"""Where the pages are served."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import expect

from tests.support.browser import stat
from tests.support.live import Http

PREFIX = "/under/a/prefix"


@contextmanager
def prefix_proxy(target):
    """Gives its port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(PREFIX):
                return self.send_error(404)
            key = self.headers.get("authorization", "").removeprefix("Bearer ")
            reply = target.call("GET", self.path.removeprefix(PREFIX), key=key)
            self.send_response_only(reply.status)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(reply.text.encode())

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


def test_each_way_to_write_an_address_works_under_a_proxys_prefix(live, open_page):
    with prefix_proxy(live) as port:
        origin = f"http://127.0.0.1:{port}{PREFIX}"
        page = open_page(port, f"{PREFIX}/admin", live.admin_key)
        for path in ("/admin/", "/admin/ui/"):
            page.goto(origin + path)
            expect(page).to_have_url(f"{origin}/admin/ui")
            expect(stat(page, "Revenue")).to_have_text("$0.00")
        page = open_page(port, f"{PREFIX}/portal/", live.key)
        expect(stat(page, "Spend today")).to_have_text("$0.00")
        expect(page.get_by_text(f"{origin}/v1")).to_be_visible()


def test_with_an_admin_port_the_portal_is_on_the_tenants_port_alone(start, open_page):
    live = start(admin_port=0)
    expect(stat(open_page(live.port, "/portal", live.key), "Spend today")).to_have_text("$0.00")
    expect(stat(open_page(live.admin_port, "/admin/ui", live.admin_key), "Revenue")).to_have_text("$0.00")
    assert Http(live.admin_port, "").call("GET", "/portal").status == 404
    assert [live.call("GET", path).status for path in ("/admin", "/portal/console/main.js")] == [404, 404]


def test_a_page_may_load_only_its_own_files_and_cannot_be_framed(live):
    for path in ("/admin/ui", "/portal"):
        policy = live.call("GET", path, key="").headers["content-security-policy"]
        assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy.split("; "))
