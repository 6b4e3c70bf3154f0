"""The step profiler and `train.log` in real ranks: on a stand-in for CUDA, and under torch.compile."""

import re
from pathlib import Path
from unittest import mock

import pytest

from tests.support import until
from tests.support.nvml import build_nvml
from torchrelay import train
from torchrelay.agent.rank.profiler import StepProfiler

# The GPU runs what it is given in order, on a timeline of its own, while the host runs ahead.
ON_A_STAND_IN_GPU = """
import os, pathlib, time, types, torch
from torchrelay import train

class Gpu:
    queued = done = 0.0
    is_capturing = False

class Event:
    def __init__(self, enable_timing=False): pass
    def record(self, stream):
        assert stream is STREAM and not Gpu.is_capturing
        self.at = Gpu.queued
    def query(self):
        assert not Gpu.is_capturing
        return self.at <= Gpu.done
    def elapsed_time(self, end):
        assert end.query(), "that would synchronize"
        return (end.at - self.at) * 1000

class Stream:
    device = 0
    def wait_event(self, seconds): Gpu.queued += seconds * (self is STREAM)

class Samples(list):
    def __getitem__(self, index):
        Gpu.queued += 0.004  # The GPU runs dry.
        return 0.0

class OnGpu(torch.Tensor):
    is_cuda = True
    def to(self, device, non_blocking):
        assert non_blocking
        return Copy(Gpu.queued)

class Copy(float):
    def __float__(self):
        assert self <= Gpu.done, "it was read before it arrived"
        return 7.0

STREAM, side = Stream(), Stream()
weight = torch.ones(1, requires_grad=True)
optimizer, other = torch.optim.SGD([weight], lr=0.1), torch.optim.SGD([weight], lr=0.1)
vars(torch.cuda).update(
    Event=Event, Stream=Stream, is_initialized=lambda: True, current_stream=lambda device=None: STREAM,
    is_current_stream_capturing=lambda: Gpu.is_capturing,
    get_device_properties=lambda device: types.SimpleNamespace(uuid="1"),
)
for step, _ in enumerate(torch.utils.data.DataLoader(Samples([0] * 60)), 1):
    Gpu.done = Gpu.queued - 0.2
    Gpu.queued += 0.1
    side.wait_event(1)
    STREAM.wait_event(0.02)
    weight.sum().backward()
    Gpu.is_capturing = step == 10
    optimizer.step()
    other.step()
    Gpu.is_capturing = False
    train.log(loss=torch.ones(1).as_subclass(OnGpu), step=step)
Gpu.done = Gpu.queued
while not pathlib.Path("finish").exists():
    time.sleep(0.05)
"""


def test_on_a_gpu_times_and_values_are_read_only_once_they_have_passed(local):
    Path("train.py").write_text(ON_A_STAND_IN_GPU)
    flags = [f"--env=LD_LIBRARY_PATH={build_nvml(local.folder)}", "--retry=0", "--detach"]
    local.cli("run", "--name=train", *flags, "train.py")
    [rank] = until(
        lambda: [each for each in local.job().ranks if each.compute and each.gpu_percent], "a profile"
    )
    assert (rank.data, rank.compute, rank.waiting, rank.gc) == pytest.approx((0.004, 0.1, 0.02, 0))
    assert (rank.gpu_index, rank.gpu_percent) == (1, 20)
    local.open_gate("finish")
    assert local.client.wait("train").series == {"loss": [(step, 7) for step in range(1, 61)]}


@pytest.mark.parametrize(("collections", "measured"), [(0, 12), (120, 12), (200, 6), (400, 4)])
def test_steps_are_sampled_only_where_timing_their_collections_costs_too_much(collections, measured):
    profiler = StepProfiler(None)
    profiler._ring, profiler._clock.now = mock.Mock(), lambda: 0.0
    profiler.on_step()
    for _ in range(12):
        for phase in ("start", "stop") * collections:
            profiler._on_gc(phase, {"generation": 0})
        profiler.on_step()
    assert profiler._ring.append.call_count == measured


LOGS_BY_EPOCH = """
from torchrelay import train

for step in range(1, 5):
    train.log(early=step, step=step)
    train.progress(step)
    if step % 2 == 0:
        train.log(score=step, step=step // 2)
"""


def test_a_logged_step_does_not_take_the_jobs_step_back(local):
    Path("train.py").write_text(LOGS_BY_EPOCH)
    local.cli("run", "--name=train", "train.py")
    assert local.job().progress.step == 4
    assert local.job().series == {"early": [(1, 1), (2, 2), (3, 3), (4, 4)], "score": [(2, 2), (4, 4)]}


COMPILED = """
import torch, torch.distributed as dist
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint

dist.init_process_group("gloo")
torch.manual_seed(0)
layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
model = torch.nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

@torch.compile(backend="eager")
def step(batches):
    loss = model(next(batches)).square().mean()
    loss.backward()
    return loss.detach()

@torch.compile(backend="eager", fullgraph=True)
def mean(loss):
    dist.all_reduce(loss)
    return loss / 2

batches = iter(torch.utils.data.DataLoader(torch.randn(64, 4), batch_size=2))
for number in range(30):
    loss = step(batches)
    optimizer.step()
    checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=True).backward()
print("result", mean(loss).item(), counters["stats"]["unique_graphs"], counters["frames"]["total"])
batches._dataset_fetcher.fetch = int
next(batches)
"""


@pytest.mark.slow
def test_measuring_changes_neither_results_nor_compiled_graphs_nor_the_place_of_an_error(local):
    Path("train.py").write_text(COMPILED)
    outcomes = []
    for name, flags in (("on", []), ("off", ["--env=TORCHRELAY_NO_PROFILER=1"])):
        output = local.cli("run", f"--name={name}", "--retry=0", *flags, "train.py", code=1).stdout
        job = local.job(name)
        assert bool(job.ranks) == (name == "on")
        outcomes.append((re.search("^result .*", output, re.MULTILINE)[0], job.supervision.last_cause.place))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("value", ["0.5", None, [1], 1j])
def test_what_is_no_number_is_refused_outside_a_job_too(value):
    with pytest.raises(TypeError, match=r"cannot log 'loss', which is \w+: give a number"):
        train.log(loss=value)
