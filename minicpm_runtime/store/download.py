"""Resumable downloads through huggingface_hub's HTTP client, whose own downloader cannot resume after a restart."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from huggingface_hub import HfApi, constants, get_session
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers, httpx  # type: ignore[attr-defined]

from minicpm_runtime.core.errors import MiniCPMError, ModelFileError, is_transient
from minicpm_runtime.formats.gguf_file import GgufFile, IncompleteHeaderError
from minicpm_runtime.manifests import Entry

RETRY_DELAYS = (0.5, 1.0, 2.0)  # seconds to wait after consecutive attempts that made no progress
_TIMEOUT = httpx.Timeout(max(30, constants.HF_HUB_DOWNLOAD_TIMEOUT), connect=10)
_FIRST_HEADER_BYTES = 6 << 20  # holds a MiniCPM5 header
_HTTP_REASONS = {
    401: "the file is private or missing, or the token is wrong",
    403: "access is forbidden, by the host or by a proxy on the way",
    404: "there is no such file or revision",
}

# With telemetry on, the client tells the hub which coding agent runs it.
constants.HF_HUB_DISABLE_TELEMETRY = True


class NetworkError(MiniCPMError):
    """The host could not be reached or broke off, so nothing is known about the file."""

    code = "network"


class RefusedError(ModelFileError):
    """The host answered, and will not hand the file over."""


@dataclass(frozen=True)
class RemoteFile:
    name: str
    url: str = field(repr=False)  # it may be signed
    size: int | None = None
    sha256: str | None = None
    version: str | None = None  # whatever names this content where no digest is known: a commit or an ETag
    token: str | None = field(default=None, repr=False)

    def with_metadata(self) -> Self:
        """Returns a copy with the size and version that the host reports."""
        with self._get("0-0") as response:
            size = _total_size(response)
            validator = response.headers.get("etag", response.headers.get("last-modified"))
        if size is None:
            raise RefusedError(f"{_host(self.url)} gives no size for {self.name}. Download it and load it by its path.")
        return replace(self, size=size, version=self.version or validator)

    def header(self) -> GgufFile:
        """Reads no more of a GGUF file than its header needs."""
        size = self.size or self.with_metadata().size or 0
        prefix, wanted = bytearray(), _FIRST_HEADER_BYTES
        with self._get("0-") as response:
            for chunk in response.iter_bytes():
                prefix += chunk
                if len(prefix) >= min(wanted, size):
                    try:
                        return GgufFile.from_prefix(bytes(prefix), size, self.name)
                    except IncompleteHeaderError:
                        wanted = 2 * len(prefix)
        raise NetworkError(f"{_host(self.url)} sent only part of the header of {self.name}. Try again.")

    def download(self, partial: Path, on_bytes: Callable[[int], None]) -> None:
        """Completes `partial`, resuming from what it holds. The caller checks the digest."""
        assert self.size is not None
        partial.touch()
        delays, furthest = iter(RETRY_DELAYS), partial.stat().st_size
        while partial.stat().st_size != self.size:
            try:
                self._append(partial, self.size, on_bytes)
            except NetworkError:
                if partial.stat().st_size > furthest:
                    delays, furthest = iter(RETRY_DELAYS), partial.stat().st_size
                if (delay := next(delays, None)) is None or constants.HF_HUB_OFFLINE:
                    raise
                on_bytes(partial.stat().st_size)
                time.sleep(delay)

    def _append(self, partial: Path, size: int, on_bytes: Callable[[int], None]) -> None:
        start = partial.stat().st_size if partial.stat().st_size < size else 0
        with self._get(f"{start}-") as response, partial.open("ab") as stream:
            if (offered := _total_size(response)) not in (None, size):  # a Wi-Fi network's login page, say
                raise RefusedError(
                    f"{_host(self.url)} offered {offered:,} bytes for {self.name}, not {size:,}. "
                    "Check that no proxy or login page answers in its place."
                )
            if not response.headers.get("content-range", "").startswith(f"bytes {start}-"):
                start = 0  # the host ignored the range
            stream.seek(stream.truncate(start))
            for chunk in response.iter_bytes():
                if stream.tell() + len(chunk) > size:
                    stream.truncate(0)
                    raise RefusedError(f"{_host(self.url)} sent more than the {size:,} bytes of {self.name}.")
                stream.write(chunk)
                on_bytes(stream.tell())
        if partial.stat().st_size < size:
            raise NetworkError(f"{_host(self.url)} sent only part of {self.name}. Try again: the download resumes.")

    @contextmanager
    def _get(self, byte_range: str) -> Iterator[httpx.Response]:
        # The client drops the token when a redirect leaves the hub.
        headers = build_hf_headers(token=self.token) if on_hub(self.url) else {}
        headers |= {"Range": f"bytes={byte_range}", "Accept-Encoding": "identity"}
        with (
            _translate_errors(self.url, self.name),
            get_session().stream("GET", self.url, headers=headers, timeout=_TIMEOUT) as response,
        ):
            response.raise_for_status()
            yield response


def on_hub(url: str) -> bool:
    return url.startswith(f"{constants.ENDPOINT}/")


def file_name_in(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0:  # reading the port checks its range
            return unquote(parts.path.rpartition("/")[2]) or parts.hostname
    raise ModelFileError("The model's URL has no valid host and port. Check it.")


def hub_location(url: str) -> tuple[str, str, str] | None:
    """Parses a link into the hub as its repository, revision and file."""
    link = re.fullmatch(r"/([^/]+/[^/]+)/(?:resolve|blob)/([^/]+)/([^?#]+).*", url.removeprefix(constants.ENDPOINT))
    return (link[1], unquote(link[2]), unquote(link[3])) if link and on_hub(url) else None


def pinned_files(entry: Entry, token: str | None = None) -> list[RemoteFile]:
    return [
        RemoteFile(pin.name, _hub_url(entry.repo, pin.name, entry.revision), pin.size, pin.sha256, token=token)
        for pin in entry.files
    ]


def repo_files(repo: str, revision: str | None, token: str | None) -> dict[str, RemoteFile]:
    """Lists every file of a hub repository, all at one commit."""
    with _translate_errors(constants.ENDPOINT, repo):
        info = HfApi(constants.ENDPOINT, token).model_info(repo, revision=revision, files_metadata=True, timeout=15)
    return {
        file.rfilename: RemoteFile(
            file.rfilename,
            _hub_url(repo, file.rfilename, info.sha or revision),
            file.size,
            file.lfs.sha256 if file.lfs else None,
            file.blob_id or info.sha,
            token,
        )
        for file in info.siblings or []
    }


def _total_size(response: httpx.Response) -> int | None:
    if response.headers.get("content-encoding", "identity") != "identity":
        return None
    whole = response.headers.get("content-range", response.headers.get("content-length", "")).split("/")[-1]
    return int(whole) if whole.isdecimal() else None


def _hub_url(repo: str, name: str, revision: str | None) -> str:
    return f"{constants.ENDPOINT}/{repo}/resolve/{quote(revision or 'main', safe='')}/{quote(name)}"


def _host(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[2]


@contextmanager
def _translate_errors(url: str, name: str) -> Iterator[None]:
    """Turns HTTP errors into ours. They name only the host and drop their cause, since a URL may hold a secret."""
    try:
        get_session()
    except (ValueError, OSError, httpx.InvalidURL) as error:
        raise NetworkError(
            f"Cannot set up downloads: {error}. Check SSL_CERT_FILE, and that each proxy variable starts with "
            "http://, https:// or socks5://."
        ) from None
    try:
        yield
    except (httpx.HTTPStatusError, HfHubHTTPError) as error:
        status = error.response.status_code
        if is_transient(status):
            raise NetworkError(f"{_host(url)} answered HTTP {status} for {name}. Try again later.") from None
        reason = _HTTP_REASONS.get(status, "the request was not accepted")
        raise RefusedError(f"{_host(url)} refused {name} (HTTP {status}): {reason}.") from None
    except OfflineModeIsEnabled:
        raise NetworkError(f"{name} is not stored yet, and HF_HUB_OFFLINE is set. Unset it to download.") from None
    except (HFValidationError, httpx.InvalidURL):
        raise ModelFileError(f"{name} is not a valid repository id or URL.") from None
    except (httpx.LocalProtocolError, UnicodeEncodeError):
        raise ModelFileError("The hub token cannot be sent in a header. Check it for stray characters.") from None
    except httpx.HTTPError as error:
        raise NetworkError(
            f"Cannot get {name} from {_host(url)}: {str(error) or type(error).__name__}. "
            "Check the connection and try again: the download resumes."
        ) from None
