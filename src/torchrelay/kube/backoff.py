"""Exponential backoff for watches and other retried requests."""

import time

from torchrelay.kube.errors import ApiError, KubeError

FIRST_DELAY_SECONDS = 0.2
MAX_DELAY_SECONDS = 10.0
MAX_RETRY_AFTER_SECONDS = 120.0
"""A longer Retry-After is taken for a proxy's mistake."""
STEADY_SECONDS = 5.0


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
        import random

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
