"""Errors, sorted by what has to change. Each is one line, and those about the folder reach every rank."""


class SessionError(Exception):
    """The script uses a Session in a way that cannot work. Also the base of the others."""


class FolderRefused(SessionError):
    """Training cannot start from this folder, and trying again will not help."""


class CheckpointFailed(SessionError):
    """A checkpoint could not be written or read. Those committed before it are untouched."""


class Superseded(SessionError):
    """A newer attempt has taken the folder, so this one has no more to do."""
