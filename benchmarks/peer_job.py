"""The reference job without torchrelay: with torchft, or with a periodic `dcp.async_save`.

It writes the same notes as tests/support/reference_job.py.
"""

import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from reference_model import GLOBAL_BATCH, WAIT_SECONDS, WIDTH, build_model, build_optimizer
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

SAVE_EVERY = 4
"""Steps. It is Young's best interval for a fault every 20 s, if a save costs 0.3 s."""


def note(file, *fields):
    with (FOLDER / file).open("a") as notes:
        notes.write(" ".join(map(str, (os.environ["TORCHELASTIC_RESTART_COUNT"], RANK, *fields))) + "\n")


def forward_and_backward(model):
    inputs = torch.randn(GLOBAL_BATCH // 2, WIDTH)
    model.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), inputs)
    time.sleep(WAIT_SECONDS)
    loss.backward()


def with_async_save():
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(build_model())
    optimizer, schedule = build_optimizer(model)
    for_saves, saving, step = dist.new_group(backend="gloo"), None, 0

    def state():
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "schedule": schedule.state_dict(), "step": step}

    # Saves take turns in two directories, and one counts once it has its metadata.
    if whole := sorted(FOLDER.glob("saves/*/.metadata"), key=lambda each: each.stat().st_mtime):
        dcp.load(loaded := state(), checkpoint_id=whole[-1].parent)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        schedule.load_state_dict(loaded["schedule"])
        step = loaded["step"]
    note("ranks", os.getpid(), step)
    while True:
        forward_and_backward(model)
        optimizer.step()
        schedule.step()
        step += 1
        note("steps", step, time.time())
        if step % SAVE_EVERY == 0:
            if saving:
                saving.result()
            directory = FOLDER / "saves" / str(step // SAVE_EVERY % 2)
            (directory / ".metadata").unlink(missing_ok=True)
            saving = dcp.async_save(state(), checkpoint_id=directory, process_group=for_saves)


def with_torchft():
    import torchft

    model = build_model()
    optimizer, schedule = build_optimizer(model)
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule}
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(timeout=timedelta(seconds=10)),
        load_state_dict=lambda state: [each.load_state_dict(state[name]) for name, each in objects.items()],
        state_dict=lambda: {name: each.state_dict() for name, each in objects.items()},
        min_replica_size=1,
        replica_id=f"replica{RANK}",
    )
    note("ranks", os.getpid(), 0)
    while True:
        manager.start_quorum()
        forward_and_backward(model)
        # Its DDP wrapper fails an assertion when a gloo peer dies.
        for work in [manager.allreduce(each.grad) for each in model.parameters()]:
            work.wait()
        if manager.should_commit():
            optimizer.step()
            schedule.step()
            # A step that one replica takes alone has half the samples.
            note("steps", manager.batches_committed() / 2, time.time())


if __name__ == "__main__":
    FOLDER, RANK = Path(sys.argv[2]), int(os.environ.get("REPLICA") or os.environ["RANK"])
    torch.set_num_threads(1)
    {"async_save": with_async_save, "torchft": with_torchft}[sys.argv[1]]()
