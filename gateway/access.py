"""Access control: the Host, Origin and key checks that every request passes, and the routes that a key opens."""

import hmac
import ipaddress
import re

from aiohttp import web

from minicpm_runtime.core.errors import ConfigError, RequestFailedError
from minicpm_runtime.gateway.config.file import DEFAULT_ALIAS, Config
from minicpm_runtime.gateway.context import OWNER
from minicpm_runtime.gateway.keys import ROUTE_KEY, KeyStore, RouteKey
from minicpm_runtime.gateway.policy.verdict import strictest
from minicpm_runtime.gateway.settings import RuntimeSettings, is_loopback
from minicpm_runtime.gateway.strategies.base import Route
from minicpm_runtime.gateway.strategies.by_content import ByContentRoute

KEY_HEADERS = ("authorization", "x-api-key", "x-minicpm-key")
HEADER_NAME = re.compile(r"[\w.-]+", re.ASCII)
PREFLIGHT = {
    "Access-Control-Allow-Methods": "GET, POST, DELETE",
    "Access-Control-Allow-Private-Network": "true",
    "Access-Control-Max-Age": "600",
}
HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::\d+)?")


class Caller:
    """The holder of the owner's key, which opens everything, or of a route key."""

    def __init__(self, route_key: RouteKey | None, own_keys: tuple[str, ...]) -> None:
        self.key_id = route_key.id if route_key else OWNER
        self.own_keys = own_keys  # those of our keys that the request's headers may hold, which never go upstream
        self._route_key = route_key

    @property
    def is_owner(self) -> bool:
        return self._route_key is None

    def require_owner(self) -> None:
        if not self.is_owner:
            advice = "send the one that `minicpm-runtime key` prints"
            raise RequestFailedError(403, "owner_key_required", f"A route key does not open this path; {advice}")

    def routes(self, config: Config) -> list[Route]:
        """Returns the routes that the caller may use, with its default route first."""
        routes = config.routes_default_first
        if (key := self._route_key) is None:
            return routes
        # A reload that tightens the key's route tightens the key. One that loosens or renames it closes that route.
        issued_for = config.routes.get(key.route)
        loosest = strictest(key.policy, config.route_policy(issued_for)) if issued_for else key.policy

        # The built-in route `minicpm` stands for the local models, which callers may also name one by one.
        targets = issued_for.answer_targets if isinstance(issued_for, ByContentRoute) else ()
        models = [config.targets[name].id for name in targets]

        def opens(route: Route) -> bool:
            policy = config.route_policy(route)
            if policy == loosest:
                return route is issued_for or route.id in models
            return strictest(policy, loosest) == policy

        return sorted(filter(opens, routes), key=lambda route: (route is not routes[0], route is not issued_for))

    def route(self, config: Config, model: str) -> Route:
        """Returns the route that a request's `model` names, if the caller may use it."""
        routes, key = self.routes(config), self._route_key
        if model == DEFAULT_ALIAS and model not in config.routes and routes:
            return routes[0]
        if route := next((route for route in routes if route.id == model), None):
            return route
        names = ", ".join(sorted(route.id for route in routes)) or "none"
        if key and (model in config.routes or model in (key.route, DEFAULT_ALIAS)):
            message = (
                f"This key does not open model {model!r}. It was issued for {key.route!r} under the policy "
                f"{key.policy}, and now opens: {names}. `minicpm-runtime connect` and `key --route` issue another."
            )
            raise RequestFailedError(403, "route_not_allowed", message, "model")
        message = f"model {model[:200]!r} is not served here; the models are: {names}"
        raise RequestFailedError(404, "model_not_found", message, "model")


class AccessControl:
    def __init__(
        self, owner_key: str, bound_host: str, settings: RuntimeSettings, route_keys: KeyStore | None = None
    ) -> None:
        if not owner_key.strip():
            raise ConfigError("The gateway does not run without a key: unset MINICPM_RUNTIME_API_KEY to generate one")
        self._owner_key = owner_key
        self._route_keys = route_keys
        self._host_names = {_host_name(name) for name in (bound_host, *settings.allowed_hosts)}
        self._origins = set(map(_as_browsers_send, settings.allowed_origins))
        self._on_network = not is_loopback(bound_host)

    def check_origin(self, request: web.BaseRequest) -> None:
        """Refuses requests from other sites' web pages, whether they name our address or use DNS rebinding."""
        host = request.headers.get("host", "")
        name = _host_name(host)
        if not (name in self._host_names or is_loopback(name) or (self._on_network and _is_ip_address(name))):
            advice = "to allow another name, add it to allowed_hosts under [runtime]"
            raise RequestFailedError(403, "host_not_allowed", f"The Host header does not name this machine; {advice}")
        origin = request.headers.get("origin")
        if origin is not None and origin.lower() not in (*self._origins, f"{request.scheme}://{host.lower()}"):
            advice = "to allow one, add it to allowed_origins under [runtime]"
            raise RequestFailedError(403, "origin_not_allowed", f"Other origins may not call this gateway; {advice}")

    def cors_headers(self, request: web.BaseRequest) -> dict[str, str]:
        """Returns the headers that let a page of an allowed origin call us and read the reply. It still needs a key."""
        if (origin := request.headers.get("origin", "")).lower() not in self._origins:
            return {}
        headers = {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*", "Vary": "Origin"}
        if request.method == "OPTIONS":
            wanted = HEADER_NAME.findall(request.headers.get("access-control-request-headers", ""))
            headers |= PREFLIGHT | {"Access-Control-Allow-Headers": ", ".join(wanted)}
        return headers

    def authenticate(self, request: web.BaseRequest) -> Caller:
        """Returns the caller that the request's key identifies. With both the owner's and a route key, the latter."""
        offered = [re.sub("(?i)^bearer ", "", request.headers.get(name, "")).strip() for name in KEY_HEADERS]
        own_keys = (self._owner_key, *(key[0] for key in ROUTE_KEY.finditer(" ".join(request.headers.values()))))
        for secret in offered:
            if self._route_keys and (route_key := self._route_keys.authenticate(secret)):
                return Caller(route_key, own_keys)
        for secret in offered:
            if hmac.compare_digest(secret.encode(errors="surrogateescape"), self._owner_key.encode()):
                return Caller(None, own_keys)
        advice = "send one that `minicpm-runtime key` prints as a bearer token, x-api-key or x-minicpm-key"
        raise RequestFailedError(401, "invalid_api_key", f"The key is missing, wrong or revoked: {advice}")


def _as_browsers_send(origin: str) -> str:
    origin = origin.lower().removesuffix("/")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _is_ip_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


def _host_name(header: str) -> str:
    found = HOST_AND_PORT.fullmatch(header.lower())
    return (found[1] or found[2]).removesuffix(".") if found else header.lower()
