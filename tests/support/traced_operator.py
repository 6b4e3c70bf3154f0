"""The operator, logging each write at the moment that it leaves."""

import logging

from torchrelay.cli import start
from torchrelay.kube.async_client import AsyncApi

real_attempt = AsyncApi._attempt


async def trace_then_attempt(self, request, *arguments):
    if request.method != "GET":
        logging.getLogger("trace").info("write", extra={"path": request.target})
    return await real_attempt(self, request, *arguments)


if __name__ == "__main__":
    AsyncApi._attempt = trace_then_attempt
    start()
