"""Reports steps as a training would, and restarts in milliseconds, as it has no torch.

Each argument is the fate of one attempt: `ok`, `raise`, `kill` or `hang`. The ranks take turns at the faults.
"""

import os
import signal
import sys
import time
from pathlib import Path

from torchrelay.protocol.shared_progress import SharedProgress

SAVE_EVERY, LOST_STEPS = 10, 3

restarts, rank, size = (
    int(os.environ[name]) for name in ("TORCHELASTIC_RESTART_COUNT", "RANK", "WORLD_SIZE")
)
fate, words = sys.argv[1 + restarts], os.environ.get("WORDS", "loss is nan")
board = SharedProgress.of_this_rank()


def load_batch():
    time.sleep(600)


def wait_for_peers():
    time.sleep(600)


def meet_peers():
    Path(f"met-{restarts}-{rank}").touch()
    while not all(Path(f"met-{restarts}-{peer}").exists() for peer in range(size)):
        time.sleep(0.005)


meet_peers()
is_fated, last_step = rank == (restarts + 1) % size, (restarts + 1) * SAVE_EVERY + LOST_STEPS
for step in range(restarts * SAVE_EVERY, last_step + 1):
    if not (is_fated and fate == "hang" and step == last_step):  # It hangs before it has finished that one.
        board.set_step(step)
    time.sleep(float(os.environ.get("STEP_SECONDS", "0.004")))
    if step == (restarts + 1) * SAVE_EVERY:
        board.set_phase("save")
        time.sleep(0.01)
        board.set_saved_step(step)
        board.set_phase("")
print(f"step {step}: {words}", flush=True)

if fate != "ok" and not is_fated:
    wait_for_peers()
elif fate == "raise":
    raise ValueError(words)
elif fate == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
elif fate == "hang":
    load_batch()
