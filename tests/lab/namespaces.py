"""The namespace system calls, which `os` offers only from Python 3.12."""

import contextlib
import ctypes
import os
from pathlib import Path

CLONE_NEWCGROUP = 0x02000000
CLONE_NEWNET = 0x40000000


def _call_libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")


def unshare_cgroups():
    _call_libc("unshare", CLONE_NEWCGROUP)


@contextlib.contextmanager
def network_of(pid):
    """Move the calling thread, and no other, into a process's network namespace and back."""
    with Path("/proc/thread-self/ns/net").open("rb") as home, Path(f"/proc/{pid}/ns/net").open("rb") as away:
        _call_libc("setns", away.fileno(), CLONE_NEWNET)
        try:
            yield
        finally:
            _call_libc("setns", home.fileno(), CLONE_NEWNET)
