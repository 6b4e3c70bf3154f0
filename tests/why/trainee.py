"""Reports steps, with no torch. At step 40 the last rank meets the fate in its argument."""

import itertools
import os
import sys
import time
from pathlib import Path

from torchrelay.wire.board import Board

fate = sys.argv[1]
is_last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
is_first_attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT") == "0"
board = Board.of_this_rank()


def load_batch():
    while not Path("thaw").exists():
        time.sleep(0.2)


def wait_for_peers():
    while not Path("thaw").exists():
        time.sleep(0.2)


for step in itertools.count():
    if board:
        board.set_step(step)
    if step == 40 and fate == "stall":
        load_batch() if is_last else wait_for_peers()
    elif step == 40 and is_last and (fate == "raise" or (fate == "stumble" and is_first_attempt)):
        print(os.environ.get("WORDS", ""), file=sys.stderr)
        raise ValueError(os.environ.get("WORDS", "loss is nan"))
    elif step == 40 and is_last and fate == "gorge":
        batch = b"x" * (300 << 20)
    time.sleep(0.001 if step < 40 else 0.2)
