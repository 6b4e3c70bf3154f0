"""A job's token goes to its agents. Only the token's hash is kept, so reading status gives no way in."""

import hashlib
import hmac
import secrets
from functools import cache

from torchrelay.protocol import bundle, launch

_bundle = cache(bundle.build)


def new_credential() -> tuple[str, dict[str, bytes]]:
    """The hash, and the files that an agent needs: the token and its own code."""
    token = secrets.token_hex(32)
    return digest(token), {launch.TOKEN_FILE: token.encode(), launch.BUNDLE_FILE: _bundle()}


def proves(token: str, credential: str) -> bool:
    return hmac.compare_digest(digest(token).encode(), credential.encode())


def digest(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
