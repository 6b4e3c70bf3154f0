"""A rank with the children that are hardest to find. Each notes its id in the file `pids`, then idles."""

import os
import signal
import sys
import time
from pathlib import Path


def idle():
    with Path("pids").open("a") as pids:
        pids.write(f"{os.getpid()}\n")
    order = Path(f"exit-{os.environ['RANK']}")
    while not (os.getpid() == rank_pid and order.exists()):
        time.sleep(0.02)
    sys.exit(int(order.read_text()))


rank_pid = os.getpid()
Path(f"rank-{os.environ['RANK']}").write_text(str(rank_pid))
if "--stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: Path("told").touch())
if os.fork() == 0:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.setsid()
    if os.fork() == 0 and os.fork():
        os._exit(0)  # Leaves an orphan in a session of its own.
idle()
