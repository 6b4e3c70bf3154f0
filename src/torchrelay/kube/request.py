"""Request building, retries, backoff and response handling that both clients share. No I/O."""

import re
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from torchrelay.kube.config import Config
from torchrelay.kube.config.credentials import Credential
from torchrelay.kube.errors import ApiError, KubeError, Unreachable, one_line

T = TypeVar("T")
Params = Mapping[str, str]

JSON = "application/json"
ANY_JSON = f"{JSON}, */*"
DEFAULT_TIMEOUT = 30.0
THROTTLED_RETRIES = 5
UNDECODABLE = (msgspec.DecodeError, ValueError, RecursionError)

_WARNING = re.compile(r'(\d{3}) \S+ "((?:[^"\\]|\\.)*)"')
_FROM_KUBERNETES = "299"
_MAX_REMEMBERED = 1000
FIRST_DELAY_SECONDS = 0.2
MAX_DELAY_SECONDS = 10.0
MAX_RETRY_AFTER_SECONDS = 120.0
"""A longer Retry-After is taken for a proxy's mistake."""
STEADY_SECONDS = 5.0


class Request:
    """One API request and its retry state.

    All attempts share `timeout`. A POST or PATCH that may have arrived is not resent.
    """

    def __init__(
        self,
        config: Config,
        method: str,
        path: str,
        *,
        params: Params | Sequence[tuple[str, str]] | None = None,
        body: object = None,
        content_type: str = JSON,
        timeout: float = DEFAULT_TIMEOUT,
        accept: str = ANY_JSON,
    ) -> None:
        self.method = method.upper()
        self.idempotent = self.method in ("GET", "HEAD", "PUT", "DELETE")
        try:
            self.target = quote(f"{config.address.prefix}/{path.removeprefix('/')}", safe="/%:@")
            self.target += f"?{urlencode(params)}" if params else ""
            self.body = None if body is None else msgspec.json.encode(body)
        except (msgspec.EncodeError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise KubeError(f"cannot encode the request to {path!r} ({error}); use plain values") from error
        self._config = config
        self._content_type = content_type
        self._accept = accept
        self._timeout = timeout
        self._deadline: float | None = None
        self._renewed = False
        self._throttled = 0

    def headers(self, credential: Credential, *, compressed: bool) -> list[tuple[str, str]]:
        address, proxy = self._config.address, self._config.proxy
        headers = [("Accept", self._accept), ("User-Agent", "torchrelay"), *self._config.impersonation]
        headers.append(("Accept-Encoding", "gzip" if compressed else "identity"))
        if self.body is not None:
            headers.append(("Content-Type", self._content_type))
        if authorization := credential.authorization or address.authorization:
            headers.append(("Authorization", authorization))
        if proxy and proxy.authorization and not address.secure:  # With TLS it goes in the CONNECT alone.
            headers.append(("Proxy-Authorization", proxy.authorization))
        return headers

    def seconds_left(self) -> float:
        """Return the time left. The clock starts at the first call, so logging in does not count."""
        if self._deadline is None:
            self._deadline = time.monotonic() + self._timeout
        return max(self._deadline - time.monotonic(), 0.001)  # To a socket or to aiohttp, 0 is no time-out.

    def should_renew(self, error: ApiError) -> bool:
        """Return whether to renew the credentials and retry, which is so for the first 401."""
        if error.status != 401 or self._renewed:
            return False
        self._renewed, self._deadline = True, None
        return True

    def throttle_delay(self, error: ApiError) -> float | None:
        """Return how long to wait before trying again, or None to give up.

        After a 429 or a 503 the request was not applied. After any other 5xx, it may have been applied.
        """
        is_safe = error.status in (429, 503) or (error.status >= 500 and self.idempotent)
        if not is_safe or error.retry_after is None:
            return None
        self._throttled += 1
        worthwhile = self._throttled <= THROTTLED_RETRIES and error.retry_after < self.seconds_left()
        return error.retry_after if worthwhile else None

    def unreachable(self, cause: BaseException, *, sent: bool = False) -> Unreachable:
        """Return the error for a transport failure, with its likely fix."""
        problem, advice = _diagnose(cause)
        if sent and not self.idempotent:
            advice = f"the {self.method} may have been applied, so check before you repeat it"
        proxy = self._config.proxy
        route = f" through the proxy {proxy.origin}" if proxy else ""
        return Unreachable(f"cannot reach the cluster at {self._config.server}{route}: {problem}; {advice}")


class ProxyRefused(OSError):
    """The proxy rejected a CONNECT."""

    def __init__(self, status: int) -> None:
        super().__init__(f"the proxy answered HTTP {status}")


def _diagnose(cause: BaseException) -> tuple[str, str]:
    """Return the problem and the advice for a transport failure."""
    if isinstance(cause, ssl.SSLCertVerificationError):
        return (
            f"its certificate is not trusted ({cause.verify_message})",
            "check certificate-authority and tls-server-name in the kubeconfig",
        )
    if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
        return (
            f"TLS failed ({getattr(cause, 'reason', None) or 'no reason given'})",
            "check the server's URL and the client certificate",
        )
    if isinstance(cause, ProxyRefused):
        return str(cause), "check the proxy's address and password, or list the server in NO_PROXY"
    if isinstance(cause, TimeoutError):
        problem = "timed out"
    elif isinstance(cause, ConnectionRefusedError):
        problem = "connection refused"
    else:
        problem = getattr(cause, "strerror", None) or f"the connection broke ({type(cause).__name__})"
    return problem, "check that the cluster is up, and your network or VPN"


def decode_response(body: bytes, shape: type[T], server: str) -> T:
    try:
        return msgspec.json.decode(body, type=shape)
    except UNDECODABLE as error:
        raise not_the_api(server) from error


def not_the_api(server: str) -> Unreachable:
    return Unreachable(
        f"the response from {server} is not the Kubernetes API's JSON; "
        "check the server's URL, and whether a proxy or log-in page is in the way"
    )


class _Status(msgspec.Struct):
    message: str | None = None
    reason: str | None = None
    code: int | None = None
    details: dict[str, Any] | None = None


def api_error(body: bytes, http_status: int | None = None, retry_after: str | None = None) -> ApiError:
    """Return the error for a failed response or, without `http_status`, for a watch's ERROR event."""
    text = body.decode(errors="replace")
    try:
        status = msgspec.json.decode(body, type=_Status)
    except UNDECODABLE:
        status = _Status(message=_describe_non_json(text.strip()))
    details = status.details or {}
    delay = retry_after or str(details.get("retryAfterSeconds"))
    return ApiError(
        http_status or status.code or 500,
        status.reason or "",
        status.message or "",
        details,
        text,
        float(delay) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", delay) else None,
    )


def _describe_non_json(text: str) -> str:
    # Short plain text is the API server's own, as in "404 page not found". A page may echo our headers.
    if 0 < len(text) < 200 and not re.search(r"[<\n]|Bearer|Basic", text):
        return text
    return "the response is not the Kubernetes API's JSON; check the server's URL and any proxy in between"


class WarningHandler:
    """Gives each of the API server's warnings, such as a deprecation, to `notify` once, as one line."""

    def __init__(self, notify: Callable[[str], None] | None) -> None:
        self._notify = notify
        self._seen: set[str] = set()

    def handle(self, header: bytes) -> None:
        """Report the new warnings in `header`, a response's Warning headers joined by commas."""
        if not (header and self._notify):
            return
        if len(self._seen) > _MAX_REMEMBERED:
            self._seen.clear()
        for code, quoted in _WARNING.findall(header.decode(errors="replace")):
            text = one_line(re.sub(r"\\(.)", r"\1", quoted))
            if code == _FROM_KUBERNETES and text and text not in self._seen:
                self._seen.add(text)
                self._notify(f"the cluster warns: {text}")


def retry_after_of(error: Exception | None) -> float:
    """Return the seconds that the server's Retry-After asks for, or 0."""
    return min(error.retry_after or 0, MAX_RETRY_AFTER_SECONDS) if isinstance(error, ApiError) else 0


class Backoff:
    """Gives no delay after a stream that worked, then growing delays with jitter until one works again."""

    def __init__(self) -> None:
        self._ceiling = 0.0
        self._opened_at: float | None = None
        self._failing_since: float | None = None

    def stream_opened(self) -> None:
        """Record that a stream has opened. It counts as working once it gives an event or stays open."""
        self._opened_at = time.monotonic()

    def reset(self) -> None:
        self._ceiling, self._failing_since = 0.0, None

    def next_delay(self, error: KubeError | None) -> float:
        """Return the seconds to wait before the next try."""
        import random  # Few commands get here.

        now = time.monotonic()
        if self._opened_at is not None and now - self._opened_at > STEADY_SECONDS:
            self.reset()
        self._opened_at = None
        if self._failing_since is None:
            self._failing_since = now
        delay = self._ceiling * random.uniform(0.5, 1)
        self._ceiling = min(max(self._ceiling * 2, FIRST_DELAY_SECONDS), MAX_DELAY_SECONDS)
        return max(delay, retry_after_of(error))

    def seconds_failing(self) -> float:
        return 0.0 if self._failing_since is None else time.monotonic() - self._failing_since
