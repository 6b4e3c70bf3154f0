"""Ranks that write as awkwardly as they can. Every piece of text names its author."""

import os
import random
import sys
import time
from pathlib import Path

attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1, int(os.environ["RANK"])
chance = random.Random(f"{attempt} {rank}")
count = 0


def word(stream):
    global count
    count += 1
    return f"<{attempt} {rank} {stream} {count}>"


for _ in range(int(sys.argv[1])):
    stream = chance.choice((1, 2))
    burst = "".join(
        word(stream) + "." * chance.randrange(60) + "\n" for _ in range(chance.choice((1, 3, 300)))
    )
    os.write(stream, burst.encode())
    if chance.random() < 0.2:
        os.write(stream, word(stream).encode())
        time.sleep(0.5)  # The agent passes it on unfinished.
        os.write(stream, f"{word(stream)}\n".encode())
    time.sleep(chance.random() / 20)

Path(f"wrote-{attempt}-{rank}.new").write_text(str(count))
Path(f"wrote-{attempt}-{rank}.new").rename(f"wrote-{attempt}-{rank}")
while not all(Path(f"wrote-{attempt}-{each}").exists() for each in range(int(os.environ["WORLD_SIZE"]))):
    time.sleep(0.01)
sys.exit(attempt == 1 and rank == 1)
