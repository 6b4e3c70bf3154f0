"""`python -m torchrelay.local JOB_DIR LOCK_FD [LIFELINE_FD]`: the supervisor of one local job."""

import os
import sys
from pathlib import Path


def main() -> None:
    # The submitter collects this first process at once, and so is never left with a zombie.
    if os.fork():
        os._exit(0)

    import asyncio

    from torchrelay.agent.processes import adopt_orphans, kill_descendants
    from torchrelay.local.host_resources import raise_descriptor_limit
    from torchrelay.local.store.jobs import JobDirectory
    from torchrelay.local.supervisor import supervise

    raise_descriptor_limit()
    adopt_orphans()
    lock, *lifeline = map(int, sys.argv[2:])
    try:
        asyncio.run(supervise(JobDirectory(Path(sys.argv[1])), lock, lifeline[0] if lifeline else None))
    finally:
        # After a fault here, asyncio may kill the shims before they have ended their commands' children.
        kill_descendants()


if __name__ == "__main__":
    main()
