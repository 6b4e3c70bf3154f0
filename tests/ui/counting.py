"""Prints lines until it is stopped, the first 200 at once. It has no torch, and so starts quickly."""

import itertools
import os
import threading
import time


def count():
    for line in itertools.count():
        print(f"rank {os.environ['RANK']} of {os.environ['WORLD_SIZE']}: line {line}", flush=True)
        time.sleep(0.1 if line > 200 else 0)


threading.Thread(target=count, daemon=True).start()
time.sleep(3600)  # So that all ranks have the same stack.
