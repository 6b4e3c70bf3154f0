"""Reports steps, with no torch. At step 40 the last rank meets the fate in its argument."""

import itertools
import os
import sys
import time

from torchrelay.protocol.shared_progress import SharedProgress

fate = sys.argv[1]
is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
is_fated = fate in ("stall", "raise", "gorge") or (fate == "stumble" and is_first_attempt)
board = SharedProgress.of_this_rank()


# Each waits on one line and calls no Python, so its stack is the same whenever it is taken.
def load_batch():
    while not os.access("thaw", os.F_OK): time.sleep(0.2)  # noqa: E701  # fmt: skip


def wait_for_peers():
    while not os.access("thaw", os.F_OK): time.sleep(0.2)  # noqa: E701  # fmt: skip


for step in itertools.count():
    if board and not (
        step == 40 and is_last and fate == "stall"
    ):  # It hangs before it has finished that step.
        board.set_step(step)
    if step == 40 and is_fated:
        if not is_last:
            wait_for_peers()  # As in a collective: none gets past a step that another does not finish.
        elif fate == "stall":
            load_batch()
        elif fate == "gorge":
            batch = b"x" * (300 << 20)
        else:
            print(os.environ.get("WORDS", ""), file=sys.stderr)
            raise ValueError(os.environ.get("WORDS", "loss is nan"))
    time.sleep(0.001 if step < 40 else 0.2)
