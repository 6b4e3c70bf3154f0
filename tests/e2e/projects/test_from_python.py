"""`Client.run`, with a script and with a function from a notebook."""

import random
import threading

import pytest
from jupyter_client.manager import KernelManager

from tests.lab import BASE_IMAGE
from torchrelay import Client, TorchrelayError

CELLS = [
    """
import os
import torch
import torch.distributed as dist
from helper import SLOPE

class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1, bias=False)

def train(steps):
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(Line())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    inputs = torch.tensor([[1.0 + dist.get_rank()]])
    for _ in range(steps):
        optimizer.zero_grad()
        (model(inputs) - SLOPE * inputs).square().mean().backward()
        optimizer.step()
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} learned {model.module.weight.item():.2f}")
    dist.barrier()
    dist.destroy_process_group()
""",
    f"""
from torchrelay import Client
job = Client().run(train, 50, name="train", workers=2, image={BASE_IMAGE!r})
print(job.state, repr(job.supervision.attempt.cold_reason))
""",
]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["local", pytest.param("cluster", marks=pytest.mark.soak)], indirect=True)
def test_a_notebook_trains_a_function_on_two_ranks(backend, project_in):
    project_in(backend).write({"helper.py": "SLOPE = 3"})
    kernel, printed = KernelManager(), []
    kernel.start_kernel()
    try:
        client = kernel.client()
        client.start_channels()
        client.wait_for_ready(120)
        for cell in CELLS:
            reply = client.execute_interactive(
                cell,
                timeout=240,
                output_hook=lambda message: printed.append(message["content"].get("text", "")),
            )
            assert reply["content"]["status"] == "ok", reply["content"]
        client.stop_channels()
    finally:
        kernel.shutdown_kernel(now=True)
    lines = "".join(printed).splitlines()
    assert {f"[worker-{rank}] rank {rank} of 2 learned 3.00" for rank in (0, 1)} <= set(lines), lines
    assert "Succeeded ''" in lines


def test_the_manuals_function(local, blocks, capsys):
    blocks.python()
    assert {"[worker-1] hello from rank 1", "Succeeded"} <= set(capsys.readouterr().out.splitlines())


def test_a_script_takes_the_flags_of_run_as_keywords(local, capsys):
    (local.folder / "show.py").write_text("import os, sys\nprint(sys.argv[1:], os.environ['A'])\nsys.exit(3)")
    options = {"env": {"A": 1}, "retry": 0, "no_warm_start": True, "hang_after": 600, "running_timeout": "1h"}
    with Client() as client:
        planned = client.run("-m", "show", workers=(1, 2), dry_run=True, **options)
        assert planned.manifest["spec"]["elasticPolicy"] == {"minReplicas": 1, "maxReplicas": 2}
        assert client.list() == []
        job = client.run(local.folder / "show.py", "--lr", 0.1, **options)
    assert (job.state, capsys.readouterr().out) == ("Failed", "['--lr', '0.1'] 1\n")


@pytest.mark.parametrize(
    ("target", "options", "advice"),
    [
        (print, {"wrokers": 2}, "did you mean 'workers'"),
        (lambda: (yield), {}, "would not run its body"),
        (print, {"workers": 0}, "give 1 or more"),
        (print, {"replace": True}, "add name="),
        (lambda lock=threading.Lock(): None, {}, "cannot be pickled"),  # noqa: B008
        (lambda data=random.Random(0).randbytes(2**21): None, {}, "limit is 1 MiB"),  # noqa: B008
    ],
    ids=["a typo", "a generator", "no workers", "no name", "a lock", "too much data"],
)
def test_what_cannot_run_starts_nothing(local, target, options, advice):
    with pytest.raises(TorchrelayError, match=advice):
        local.client.run(target, **options)
    assert local.client.list() == []
