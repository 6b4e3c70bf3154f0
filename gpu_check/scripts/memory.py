"""Take over half of the GPU's free memory and die, leaving a child. Then take as much again, at once.

A fork, such as a loader's worker, inherits the driver's open files, and can keep its parent's memory in use.
"""

import json
import os
import signal
from pathlib import Path

import torch
from common import DEVICE, ON_GPU, attempt, kill_self, record

first_attempt = Path("first-attempt.json")
if attempt() == 1:
    size = torch.cuda.mem_get_info(DEVICE)[0] * 6 // 10 if ON_GPU else 2**26
    block = torch.empty(size, dtype=torch.uint8, device=DEVICE)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.setsid()  # A signal to the rank's process group now misses it.
        os.write(writer, b".")
        while True:
            signal.pause()
    os.read(reader, 1)
    first_attempt.write_text(json.dumps([size, child]))
    record("held", bytes=size)
    kill_self()

size, child = json.loads(first_attempt.read_text())
child_is_alive = Path(f"/proc/{child}").exists()
block = torch.ones(size, dtype=torch.uint8, device=DEVICE)
record("allocated", child_is_alive=child_is_alive, last=block[-1].item())
