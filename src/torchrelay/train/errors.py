"""Errors, sorted by what has to change. Each is one line, and those about checkpoints reach every rank."""


class SessionError(Exception):
    """The script uses a Session in a way that cannot work. Also the base of the others."""


class FolderRefused(SessionError):
    """Training cannot start from this directory, and trying again will not help."""


class CheckpointFailed(SessionError):
    """A checkpoint could not be written or read. Those committed before it are untouched."""


class StorageFull(CheckpointFailed):
    """A save failed for lack of space or quota."""


class Diverged(SessionError):
    """Parameters that were finite are not any more, so they were not saved."""


class Superseded(SessionError):
    """A newer attempt has taken the directory, so this one has no more to do."""


class PeerExited(ConnectionError):
    """Another rank has left its training loop. That rank's own failure is the cause, and not this."""
