"""Prints a line for each step until it is stopped. It has no torch, and so starts at once."""

import itertools
import os
import time

for step in itertools.count():
    print(f"line {step} of {os.environ['WORLD_SIZE']} ranks", flush=True)
    time.sleep(0.1 if step > 100 else 0)
