"""The operator, printing each request that it sends. The API server's counts include other clients'."""

from torchrelay.cli import start
from torchrelay.kube.async_client import AsyncApi

real_attempt = AsyncApi._attempt


async def print_and_attempt(self, request, *arguments):
    print("request:", request.method, request.target, flush=True)
    return await real_attempt(self, request, *arguments)


if __name__ == "__main__":
    AsyncApi._attempt = print_and_attempt
    start()
