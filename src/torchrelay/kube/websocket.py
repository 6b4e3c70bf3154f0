"""A WebSocket to the API server."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager

import aiohttp
from yarl import URL

from torchrelay.kube.config import Config
from torchrelay.kube.config.credentials import Credential
from torchrelay.kube.errors import ApiError
from torchrelay.kube.request import ProxyRefused, Request


@asynccontextmanager
async def connect(
    config: Config, request: Request, credential: Credential, protocols: Sequence[str]
) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
    proxy, tls = config.proxy, config.tls_context(credential.key_pair)
    password = proxy.authorization if proxy else None
    no_limit = aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), timeout=no_limit) as session:
        with _translating_errors(request):
            opening = session.ws_connect(
                URL(config.address.origin + request.target, encoded=True),
                protocols=protocols,
                max_msg_size=0,
                headers=request.headers(credential),
                ssl=tls or True,
                server_hostname=config.trust.server_name if tls else None,
                proxy=proxy.origin if proxy else None,
                proxy_headers={"Proxy-Authorization": password} if password else None,
            )
            socket = await asyncio.wait_for(opening, request.seconds_left())
        async with socket:
            yield socket


@contextmanager
def _translating_errors(request: Request) -> Iterator[None]:
    try:
        yield
    except aiohttp.WSServerHandshakeError as error:
        path = request.target.partition("?")[0]
        raise ApiError(error.status, message=f"the server refused to open {path}") from None
    except aiohttp.ClientHttpProxyError as error:
        raise request.unreachable(ProxyRefused(error.status)) from None  # Its repr has the proxy's password.
    except aiohttp.ClientConnectorCertificateError as error:
        raise request.unreachable(error.certificate_error) from error
    except aiohttp.ClientConnectorError as error:
        raise request.unreachable(error.os_error) from error
    except asyncio.TimeoutError as error:
        raise request.unreachable(TimeoutError(), sent=True) from error
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
        raise request.unreachable(error, sent=True) from error
