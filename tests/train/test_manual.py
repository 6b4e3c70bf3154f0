"""The loops of docs/guides/checkpoints.md, on two ranks."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info

from tests.train.launcher import note, signal_self
from tests.train.scripts import assert_stops_change_nothing
from torchrelay.protocol.checkpoints import checkpoints_in
from torchrelay.train import Session


def problem(samples):
    torch.manual_seed(0)
    return torch.nn.Linear(4, 2), TensorDataset(torch.randn(samples, 4), torch.randint(2, (samples,)))


def weights_of(model):
    return model.weight.flatten().tolist()


def names_for(model, dataset):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    replica = DistributedDataParallel(model)
    return {"model": replica, "dataset": dataset, "optimizer": optimizer, "cross_entropy": cross_entropy}


def whole_loop(folder, block, stop_at=None):
    def factor(step):
        if step == stop_at:
            signal_self()
        return 0.9**step

    model, dataset = problem(200)
    names = names_for(model, dataset)
    scheduler = torch.optim.lr_scheduler.LambdaLR(names["optimizer"], factor)
    names |= {"scheduler": scheduler, "evaluate": lambda _: note("evaluated", scheduler.last_epoch)}
    exec(block.replace("/data/run", str(folder)), names)
    note("weights", weights_of(model))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_manuals_loop_stops_resumes_and_can_be_read_by_torch(blocks, launch, folder, tmp_path):
    block = blocks.take()
    [undisturbed] = launch(whole_loop, folder=tmp_path / "other", block=block).ends_with(0).notes("weights")
    stopped = launch(whole_loop, 2, block=block, stop_at=1).ends_with(143)
    resumed = launch(whole_loop, 1, block=block).ends_with(0)
    assert stopped.notes("evaluated") + resumed.notes("evaluated") == [4, 8, 12]

    model, _ = problem(1)
    blocks.python(torch=torch, model=model, path=folder / str(checkpoints_in(folder)[0]))
    assert weights_of(model) == pytest.approx(undisturbed, abs=1e-5)


class Rows(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        worker = get_worker_info()
        return (self.dataset[index] for index in range(worker.id, len(self.dataset), worker.num_workers))


def in_a_session(folder, stop, block):
    def stopping(*arguments):
        if session.step % 5 == 1:
            stop()
        return cross_entropy(*arguments)

    model, dataset = problem(200)
    names = names_for(model, dataset) | {"stream": Rows(dataset), "cross_entropy": stopping, "torch": torch}
    with Session(folder, model=names["model"], optimizer=names["optimizer"]) as session:
        exec(block, names | {"session": session})
    return weights_of(model)


def test_the_manuals_steps_and_stream_resume_exactly(blocks, launch, tmp_path):
    for name in ("steps", "stream"):
        assert_stops_change_nothing(launch, in_a_session, 2, block=blocks.take(), folder=tmp_path / name)


def pieces_loop(folder, block):
    model, dataset = problem(100)
    names = names_for(model, dataset)
    with Session(folder, model=names["model"]) as session:
        exec(block, names | {"session": session})
    note("weights", weights_of(model))


def test_the_manuals_pieces_add_up_to_one_batch(blocks, launch):
    [trained] = launch(pieces_loop, 2, block=blocks.take()).ends_with(0).notes("weights")
    model, dataset = problem(100)
    inputs, labels = dataset.tensors
    cross_entropy(model(inputs), labels).backward()
    assert trained == pytest.approx((model.weight - 0.5 * model.weight.grad).flatten().tolist(), abs=1e-5)


def own_loop(folder, block):
    def write_my_checkpoint(step):
        Path(f"{folder}-{dist.get_rank()}").write_text(str(step))

    names = {"first": 1, "last": 10**9, "write_my_checkpoint": write_my_checkpoint}
    exec(block, names | {"train_one_step": dist.barrier})


def test_the_manuals_loop_without_a_session_saves_when_asked(blocks, launch, folder):
    attempt = launch(own_loop, 2, block=blocks.take())
    attempt.wait_for_step(5)
    attempt.processes[1].terminate()
    attempt.ends_with(143)
    [step] = {int(Path(f"{folder}-{rank}").read_text()) for rank in range(2)}
    assert {shared.read()[:2] for shared in attempt.progress} == {(step, step)}
