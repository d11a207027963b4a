"""Serves the static files of the page at /ui. They need no key; the data that the page shows does."""

from importlib import resources

from aiohttp import web

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_NAMES = ("style.css", "icon.svg", "main.js", "api.js", "dom.js", "chat.js", "monitor.js", "plot.js")
FILES = {"/ui": "index.html", "/ui/": "index.html"} | {f"/ui/{name}": name for name in _NAMES}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def static_file(path: str) -> web.Response:
    name = FILES[path]
    body = resources.files(__name__).joinpath(name).read_bytes()
    return web.Response(body=body, content_type=_TYPES[name.rpartition(".")[2]], charset="utf-8", headers=HEADERS)
