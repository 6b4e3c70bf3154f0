"""When a request may leave."""

import asyncio
import time
from collections.abc import Callable

_LOOK_AGAIN_SECONDS = 0.05


class RateLimit:
    """A token bucket: `burst` requests at once, and `per_second` after that, in the order that they came."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._interval = 1 / per_second
        self._head_start = (burst - 1) * self._interval
        self._next_at = float("-inf")

    async def wait(self) -> None:
        now = time.monotonic()
        turn = max(self._next_at, now - self._head_start)
        self._next_at = turn + self._interval
        if turn > now:
            await asyncio.sleep(turn - now)


async def wait_until(allowed: Callable[[], bool]) -> None:
    """Returns in the same step of the loop in which `allowed` held."""
    while not allowed():
        await asyncio.sleep(_LOOK_AGAIN_SECONDS)
