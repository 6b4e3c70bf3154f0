"""`python -m torchrelay.local FOLDER LOCK_FD [LIFELINE_FD]`: the supervisor of one local job."""

import os
import sys
from pathlib import Path


def main() -> None:
    # The submitter collects this first process at once, and so is never left with a zombie.
    if os.fork():
        os._exit(0)

    import asyncio

    from torchrelay.local.supervisor import supervise
    from torchrelay.store import JobFolder

    lock, *lifeline = map(int, sys.argv[2:])
    asyncio.run(supervise(JobFolder(Path(sys.argv[1])), lock, lifeline[0] if lifeline else None))


if __name__ == "__main__":
    main()
