"""Serves the pages' files. They hold no data, so they need no key: a page asks for one, and calls the API with it.

Every address in a page or a redirect is relative, so that both work under a proxy's path prefix.
"""

from importlib import resources

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}


def console_routes() -> list[Route]:
    redirects = {"/admin": "admin/ui", "/admin/": "ui", "/admin/ui/": "../ui"}
    return [*_page_routes("/admin/ui", "console"), *(_redirect(*each) for each in redirects.items())]


def portal_routes() -> list[Route]:
    return [*_page_routes("/portal", "portal"), _redirect("/portal/", "../portal")]


def _page_routes(path: str, own_folder: str) -> list[Route]:
    return [
        _file_route(path if kind == "html" else f"{path}/{folder}/{file.name}", file.read_bytes(), _MEDIA_TYPES[kind])
        for folder in (own_folder, "shared")
        for file in resources.files(__package__).joinpath(folder).iterdir()
        if (kind := file.name.rpartition(".")[2]) in _MEDIA_TYPES
    ]


def _file_route(path: str, content: bytes, media_type: str) -> Route:
    async def endpoint(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return Route(path, endpoint)


def _redirect(path: str, target: str) -> Route:
    async def endpoint(_: Request) -> Response:
        return RedirectResponse(target)

    return Route(path, endpoint)
