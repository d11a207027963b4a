"""The conventions for URLs and headers that one company's protocols share, whoever serves them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit


def is_http_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        return url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0 and " " not in url.netloc
    except ValueError:
        return False


@dataclass(frozen=True, kw_only=True, eq=False)
class ApiFamily:
    """Says where a family's endpoints lie under a base URL, and which headers it takes and returns."""

    base_prefix: str  # the start of each endpoint's path, if base URLs hold it already
    base_suffix: re.Pattern[str]  # the part of an endpoint's path that people paste into a base URL by mistake
    key_header: str
    key_prefix: str = ""
    fixed_headers: Mapping[str, str] = field(default_factory=dict)  # sent always, by the official SDKs and by us
    returned_header_prefix: str  # of the reply headers that callers get to see
    # The caller's headers that choose a version or features, and the form of the values that are passed on.
    feature_headers: Mapping[str, re.Pattern[str]] = field(default_factory=dict)

    # Under `forward_auth`:
    credential_headers: tuple[str, ...]  # the caller's credential, and what the provider checks beside it
    client_headers: tuple[str, ...]  # what describes the caller's program, and is not forwarded with a redacted request
    reserved_headers: tuple[str, ...]  # what `extra_headers` may not set
    filter_forwarded: Callable[[dict[str, str]], dict[str, str]] = dict

    def endpoint_path(self, base_path: str, endpoint: str) -> str:
        """Returns the path of an endpoint, such as "/v1/models", on a server whose base URL has this path."""
        return self.base_suffix.sub("", base_path, count=1) + endpoint.removeprefix(self.base_prefix)

    def headers(self, key: str | None) -> dict[str, str]:
        """Returns the headers of a request made with this key, or with none."""
        return {**self.fixed_headers, **({self.key_header: self.key_prefix + key} if key else {})}
