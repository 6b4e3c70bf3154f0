"""Write docs/guides/dashboard.png from a real local training that crashes once, and then has a slow rank.

Run it with `make picture`. It needs `chromium` on PATH, and looks best with the font Inter.
"""

import io
import re
import shutil
import socket
import sys

from PIL import Image
from playwright.sync_api import Route

from benchmarks.backends import local_backend
from scripts.picture import save
from tests.cli.history.browser import CHROMIUM, chromium
from tests.support import CHECKOUT, DIGITS
from tests.ui.driver import serving

PICTURE = CHECKOUT / "docs/guides/dashboard.png"
WIDTH, MARGIN, LAST_STEP = 1180, 14, 640

TRAINING = '''
"""The digits example at the pace of a larger model."""

import os
import time

import torch
import torch.distributed as dist
from digits import GLOBAL_BATCH, join_group, load_split
from torch import nn
from torch.utils.data import TensorDataset

from torchrelay.train import Session

device = join_group("gloo")
images, _, labels, _ = load_split(device)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
optimizer = torch.optim.AdamW(model.parameters())
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1, dist.get_rank()

with Session("checkpoints", model=model, optimizer=optimizer, save_every=100) as session:
    for _ in session.epochs(160):
        for inputs, targets in session.batches(TensorDataset(images, labels), global_batch=GLOBAL_BATCH):
            if (attempt, rank, session.step) == (1, 1, 220):
                raise ConnectionError("the data store has gone away")
            loss = nn.functional.cross_entropy(model(inputs), targets)
            time.sleep(0.15 if rank == 2 and session.step > 450 else 0.09)
            optimizer.zero_grad()
            session.weighted(loss).backward()
            optimizer.step()
            session.log(loss=loss)
'''


def without_host_name(route: Route) -> None:
    response, host = route.fetch(), re.escape(socket.gethostname())
    route.fulfill(response=response, body=re.sub(rf"\b{host}\b", "laptop", response.text()))


def screenshot(url: str) -> Image.Image:
    """Down to the charts. The history lies below."""
    with chromium() as browser:
        tab = browser.new_page(viewport={"width": WIDTH, "height": 1200}, device_scale_factor=2)
        tab.route(url, without_host_name)
        tab.goto(url)
        tab.wait_for_selector("#diagnosis[data-verdict=degraded]")
        key = tab.locator("#progress .key").bounding_box()
        area = {"x": 0, "y": 0, "width": WIDTH, "height": key["y"] + key["height"] + MARGIN}
        return Image.open(io.BytesIO(tab.screenshot(clip=area)))


def main() -> None:
    if not CHROMIUM:
        sys.exit("there is no chromium on PATH; install it")
    with local_backend() as backend, serving() as server:
        shutil.copy(DIGITS, backend.folder)
        (backend.folder / "train.py").write_text(TRAINING)
        backend.cli("run", "--name=digits", "--workers=4", "--detach", "train.py", cwd=backend.folder)
        try:
            for _ in backend.client.watch("digits"):
                job = backend.job("digits")
                if job.finished:
                    sys.exit(f"the picture stays as it was: {job.message}")
                if job.progress and (job.progress.step or 0) >= LAST_STEP:
                    break
            save(screenshot(f"{server.url}jobs/default/digits"), PICTURE)
        finally:
            backend.cli("delete", "digits")


if __name__ == "__main__":
    main()
