"""Plain requests to the API server: far cheaper than kubectl, and with none of the code under test."""

import contextlib
import http.client
import json
import ssl
from collections import defaultdict
from urllib.parse import urlencode, urlsplit

from .network import API_SERVER
from .processes import LabError

# Each cluster's open connections. A TLS handshake costs both ends several times what a request does.
_idle_links = defaultdict(list)


def request(state, method, path, body, params):
    """Call it in the cluster's network."""
    content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {state.settings['token']}", "Content-Type": content_type}
    try:
        answer, text = _send(state, method, f"{path}?{urlencode(params)}", body and json.dumps(body), headers)
    except (OSError, http.client.HTTPException) as error:
        raise LabError(f"{method} {path} got no answer: {error}") from error
    if answer.status >= 300:
        raise LabError(f"{method} {path} got {answer.status}: {text}")
    return json.loads(text) if answer.headers.get_content_type() == "application/json" else text


def _send(state, *message):
    idle = _idle_links[state]
    # There may be none, or the server may have closed it, as it does when it dies or after a long silence.
    with contextlib.suppress(IndexError, ConnectionError, ssl.SSLError):
        return _exchange(idle.pop(), message, idle)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(state.server_ca)
    link = http.client.HTTPSConnection(urlsplit(API_SERVER).netloc, context=tls, timeout=200)
    return _exchange(link, message, idle)


def _exchange(link, message, idle):
    try:
        link.request(*message)
        answer = link.getresponse()
        text = answer.read().decode()
    except BaseException:
        link.close()
        raise
    if not answer.will_close:
        idle.append(link)
    return answer, text
