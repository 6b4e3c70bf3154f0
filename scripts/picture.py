"""Write docs/guides/history.png from a real local training, through a crash, a hang and a resize.

Run it with `make picture`. It needs `chromium` on PATH, and looks best with the font Inter.
"""

import io
import math
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

from tests.cli.history.browser import CHROMIUM, chromium
from tests.support import CHECKOUT, DIGITS, until

PICTURE = CHECKOUT / "docs/guides/history.png"
WIDTH, MARGIN, MOST_BYTES = 1180, 13, 200_000

TRAINING = '''
"""The digits example at the pace of a larger model, with a fault in each of its first two attempts."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from digits import GLOBAL_BATCH, join_group, load_split
from torch import nn
from torch.utils.data import TensorDataset

from torchrelay.train import Session


def load_shard():
    time.sleep(600)


device = join_group("gloo")
images, _, labels, _ = load_split(device)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
optimizer = torch.optim.AdamW(model.parameters())
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1, dist.get_rank()

with Session("checkpoints", model=model, optimizer=optimizer, save_every=100) as session:
    for _ in session.epochs(160):
        for inputs, targets in session.batches(TensorDataset(images, labels), global_batch=GLOBAL_BATCH):
            if (attempt, rank, session.step) == (1, 2, 540):
                raise FloatingPointError("the loss is nan")
            if (attempt, rank, session.step) == (2, 1, 1030):
                load_shard()
            if session.step == 1450:
                Path("time-to-shrink").touch()
            loss = nn.functional.cross_entropy(model(inputs), targets)
            optimizer.zero_grad()
            session.weighted(loss).backward()
            optimizer.step()
            time.sleep(0.05)
dist.destroy_process_group()
'''


def page_of_a_training(folder: Path) -> str:
    command = [sys.executable, "-m", "torchrelay", "--local"]
    env = os.environ | {"TORCHRELAY_HOME": str(folder / "home"), "CUDA_VISIBLE_DEVICES": ""}
    shutil.copy(DIGITS, folder)
    (folder / "train.py").write_text(TRAINING)
    flags = ["--name=digits", "--workers=2:4", "--hang-after=5s"]
    with subprocess.Popen([*command, "run", *flags, "train.py"], cwd=folder, env=env) as job:
        until(lambda: (folder / "time-to-shrink").exists() or job.poll() is not None, seconds=math.inf)
        if job.returncode is None:
            subprocess.check_call([*command, "scale", "digits", "--workers=3"], env=env)
    if job.returncode:
        sys.exit("the training failed, so the picture stays as it was")
    return subprocess.check_output([*command, "history", "digits", "--html=-"], env=env, encoding="utf-8")


def screenshot(page: str, *, private: list[str]) -> Image.Image:
    """Down to the tables. The causes' tracebacks lie below."""
    with chromium() as browser:
        tab = browser.new_page(viewport={"width": WIDTH, "height": 1200}, device_scale_factor=2)
        tab.set_content(page)
        shown = " ".join(tab.locator("header, main > :not(#causes)").all_inner_texts())
        if found := [word for word in shown.split() if "/" in word or word in private]:
            sys.exit(f"the picture would show {found[0]}, which belongs to this machine; try again")
        tables = tab.locator(".tables").bounding_box()
        area = {"x": 0, "y": 0, "width": WIDTH, "height": tables["y"] + tables["height"] + MARGIN}
        return Image.open(io.BytesIO(tab.screenshot(clip=area)))


def main() -> None:
    if not CHROMIUM:
        sys.exit("there is no chromium on PATH; install it")
    host = socket.gethostname()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        page = page_of_a_training(folder).replace(f"{folder}/", "").replace(f" on {host} ", " ")
    save(screenshot(page, private=[host]), PICTURE)


def save(image: Image.Image, path: Path) -> None:
    picture = io.BytesIO()
    image.convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(picture, "PNG", optimize=True)
    if picture.tell() > MOST_BYTES:
        sys.exit(f"the picture would take {picture.tell()} bytes, which is over {MOST_BYTES}")
    path.write_bytes(picture.getvalue())
    print(f"wrote {path.relative_to(CHECKOUT)}, {picture.tell() // 1000} KB")


if __name__ == "__main__":
    main()
