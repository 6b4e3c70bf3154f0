"""The operator, killed the moment that one of its writes to a job, pod or service has been applied."""

import os
import signal

from torchrelay.cli import start
from torchrelay.kube.async_client import AsyncApi

real_request = AsyncApi.request


async def request_then_die(self, method, path, **options):
    answer = await real_request(self, method, path, **options)
    if method != "GET" and not path.endswith("/events"):
        os.kill(os.getpid(), signal.SIGKILL)
    return answer


if __name__ == "__main__":
    AsyncApi.request = request_then_die
    start()
