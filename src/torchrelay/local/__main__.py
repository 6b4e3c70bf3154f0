"""`python -m torchrelay.local FOLDER LOCK_FD [LIFELINE_FD]`: the supervisor of one local job."""

import os
import sys
from pathlib import Path

_WANTED_DESCRIPTORS = 2048


def main() -> None:
    # The submitter collects this first process at once, and so is never left with a zombie.
    if os.fork():
        os._exit(0)

    import asyncio
    import resource

    from torchrelay.agent.processes import OWNER_VARIABLE, kill_owned_by
    from torchrelay.local.supervisor import supervise
    from torchrelay.store import JobFolder

    # Each pod takes several descriptors, and macOS allows 256 by default.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED_DESCRIPTORS:
        allowed = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))

    lock, *lifeline = map(int, sys.argv[2:])
    try:
        asyncio.run(supervise(JobFolder(Path(sys.argv[1])), lock, lifeline[0] if lifeline else None))
    finally:
        # After a fault here, asyncio may kill the shims before they have ended their commands' children.
        kill_owned_by(os.environ[OWNER_VARIABLE])


if __name__ == "__main__":
    main()
