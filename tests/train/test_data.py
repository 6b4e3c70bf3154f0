"""The place in the data is kept, whatever reads it."""

import itertools
import json
import queue
import random
import shutil
import threading
from collections import deque
from pathlib import Path

import datasets
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, Subset, random_split
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

from tests.train import grid
from tests.train.launcher import note, signal_self
from tests.train.scripts import assert_stops_change_nothing, joined, refusal_of
from torchrelay.protocol.variables import ELASTIC_VARIABLE
from torchrelay.train import FolderRefused, Session, SessionError
from torchrelay.train.data import indexed
from torchrelay.train.data.indexed import LARGEST_TABLE, Permutation


@pytest.mark.parametrize("size", [20_000, 2**14, 2**14 + 1])
def test_a_large_order_has_each_sample_once_and_is_well_mixed(size, monkeypatch):
    monkeypatch.setattr(indexed, "LARGEST_TABLE", 0)
    places = torch.arange(size)
    order, other = Permutation(size, 1)[places], Permutation(size, 2)[places]
    assert torch.equal(order.sort().values, places)
    correlations = torch.corrcoef(torch.stack([places, order, order.roll(1), other]).double())
    assert (correlations - torch.eye(4)).abs().max() < 0.03


def test_a_large_order_never_changes_since_checkpoints_depend_on_it():
    assert Permutation(10**8, 0)[torch.arange(3)].tolist() == [14681942, 30571327, 7734418]


def test_a_dataset_too_large_for_any_table_is_shuffled_and_resumed(folder):
    undisturbed = read_until(folder / "undisturbed", range(10**15), 4)
    assert read_until(folder, range(10**15), 2) + read_until(folder, range(10**15), 4) == undisturbed
    assert len(set(undisturbed)) == 16
    assert max(undisturbed) > 10**14


def test_a_training_that_began_with_format_1_keeps_its_order_of_a_large_dataset(folder):
    """4ad16f7 wrote it after two of the batches in `order.json`. Never write it anew."""
    fixture = Path(__file__).with_name("format-1-large")
    shutil.copytree(fixture, folder)
    samples = [read_until(folder, range(2 * LARGEST_TABLE), crash_at) for crash_at in (4, 6)]
    assert joined(samples) == joined(json.loads((fixture / "order.json").read_text())[2:])


def buffered(depth):
    def wrap(batches):
        held = deque(itertools.islice(batches, depth))
        for batch in batches:
            held.append(batch)
            yield held.popleft()
        yield from held

    return wrap


class Prefetcher:
    """As NVIDIA's examples have it: the next batch is loaded as the present one is handed out."""

    def __init__(self, batches):
        self.batches = batches
        self.next = next(batches, None)

    def __iter__(self):
        return self

    def __next__(self):
        if self.next is None:
            raise StopIteration
        current, self.next = self.next, next(self.batches, None)
        return current


def in_groups(batches):
    """As a script that counts the tokens of a whole accumulation before it begins."""
    while group := list(itertools.islice(batches, 3)):
        yield from group


def wrapped(folder, stop, wrapper, every):
    torch.manual_seed(0)
    model, trained = torch.nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    with Session(folder, model=model, optimizer=optimizer, trained=trained) as session:
        for _ in session.epochs(2):
            for index, inputs in enumerate(
                WRAPPERS[wrapper](session.batches(torch.arange(12.0)[:, None], 1))
            ):
                stop()
                model(inputs + torch.rand(())).square().sum().backward()
                trained.append([inputs.item(), index])
                if index % every == every - 1:
                    optimizer.step()
                    optimizer.zero_grad()
    return sorted(trained), trained, model.weight.item(), session.step


WRAPPERS = {"none": iter, "three ahead": buffered(3), "prefetcher": Prefetcher, "groups": in_groups}


@pytest.mark.parametrize(
    ("wrapper", "every"),
    [
        ("none", 5),
        ("three ahead", 1),
        ("three ahead", 2),
        ("prefetcher", 1),
        ("prefetcher", 3),
        ("groups", 3),
    ],
)
def test_a_batch_is_done_when_the_optimizer_has_stepped_on_it(launch, wrapper, every):
    trained, *_ = assert_stops_change_nothing(launch, wrapped, wrapper=wrapper, every=every)
    assert [sample for sample, _ in trained] == sorted([*range(12)] * 2)


def counting_batches(folder, stop, wrap):
    seen = []
    with Session(folder, seen=seen, seed=0) as session:
        for _ in session.epochs(2):
            for number, batch in wrap(session.batches(range(9), 1)):
                seen.append([number, batch.item()])
                stop()
                if number == 4 and wrap is not capped:
                    break
    return seen


def from_one(batches):
    return enumerate(batches, 1)


def around_a_bar(batches):
    yield from enumerate(tqdm(batches), 1)


def inside_a_bar(batches):
    return tqdm(enumerate(batches, 1))


def capped(batches):
    return enumerate(itertools.islice(batches, 4), 1)


@pytest.mark.parametrize("wrap", [from_one, around_a_bar, inside_a_bar, capped])
def test_the_counts_of_enumerate_and_islice_go_on(launch, wrap):
    seen = assert_stops_change_nothing(launch, counting_batches, wrap=wrap)
    assert [number for number, _ in seen] == [1, 2, 3, 4] * 2


def test_batches_inside_a_zip_are_refused_before_a_step(folder):
    with pytest.raises(SessionError, match="give batches the zip"), Session(folder) as session:
        next(zip(session.batches(range(4), 2), DataLoader(range(4), 2, shuffle=True), strict=True))


def paired(folder, stop):
    torch.manual_seed(0)
    seen, loaders = [], [DataLoader(range(first, first + 8), 2, shuffle=True) for first in (0, 8)]
    with Session(folder, seen=seen) as session:
        for _ in session.epochs(2):
            for pair in session.batches(zip(*loaders, strict=True)):
                seen.append(torch.cat(pair).tolist())
                stop()
    return seen


def test_a_zip_of_loaders_resumes(launch):
    assert sorted(joined(assert_stops_change_nothing(launch, paired))) == sorted([*range(16)] * 2)


def choosing_at_random(folder, stop):
    torch.manual_seed(0)
    random.seed(0)
    seen = []
    with Session(folder, seen=seen) as session:
        training, _ = random_split(range(12), [8, 4])
        for _ in session.epochs(2):
            for _ in range(2):
                scale, subset = random.random(), Subset(training, torch.randperm(8)[:3].tolist())
                for batch in session.batches(subset, 1):
                    seen.append([scale, batch.item(), random.random()])
                    stop()
    return seen


def test_code_that_runs_again_draws_the_numbers_that_it_drew(launch):
    assert_stops_change_nothing(launch, choosing_at_random)


def test_another_split_of_the_data_is_refused(folder):
    first, second = random_split(range(40), [20, 20])
    read_until(folder, first, crash_at=2)
    with pytest.raises(FolderRefused, match="random_split with no seed"):
        read_until(folder, second)


def weighing_behind_a_prefetcher(folder):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Session(folder, model=model, optimizer=optimizer) as session:
        for inputs in Prefetcher(session.batches(torch.ones(11, 1), 4)):
            weight = session.weighted(torch.ones(()))
            note("weight", [len(inputs), round(weight.item(), 3)])
            (weight * model(inputs).mean()).backward()
            optimizer.step()


def test_weighted_uses_the_weight_of_the_batch_in_training(launch):
    attempt = launch(weighing_behind_a_prefetcher, 2).ends_with(0)
    assert attempt.notes("weight") == [[2, 1], [2, 1], [2, 1.333]]


def reading_in_a_thread(folder):
    with Session(folder) as session:
        ready = queue.Queue()
        threading.Thread(
            target=lambda: list(map(ready.put, session.batches(range(4), 2))), daemon=True
        ).start()
        note("trained", ready.get().tolist())


def test_batches_that_another_thread_reads_are_refused_before_a_step(launch):
    attempt = launch(reading_in_a_thread)
    assert "read by another thread" in refusal_of(attempt, "SessionError")
    assert attempt.notes("trained") == []


class Counted(IterableDataset):
    """A stream with a state of its own, which tells how many samples were made."""

    made = 0

    def __init__(self):
        self.place = 0

    def __iter__(self):
        while self.place < 40:
            Counted.made, self.place = Counted.made + 1, self.place + 1
            yield self.place - 1

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


def read_until(folder, stream, crash_at=None, global_batch=4, **options):
    """Return the samples that one attempt gets. It saves after every step."""
    samples = []
    try:
        with Session(folder, save_every=1, seed=0) as session:
            for batch in session.batches(stream, global_batch, **options):
                if session.step == crash_at:
                    raise KeyboardInterrupt
                samples += (batch["n"] if isinstance(batch, dict) else batch).tolist()
    except KeyboardInterrupt:
        pass
    return samples


def test_a_streams_own_state_spares_reading_it_again(folder, monkeypatch):
    monkeypatch.setattr("torchrelay.train.data.streams._CHEAP_SECONDS", 60)
    first, Counted.made = read_until(folder, Counted(), crash_at=8), 0
    assert first + read_until(folder, Counted()) == list(range(40))
    assert Counted.made == 8


def test_a_hugging_face_streams_state_spares_reading_it_again(folder, monkeypatch):
    monkeypatch.setattr("torchrelay.train.data.streams._CHEAP_SECONDS", 60)
    mapped, table = [], datasets.Dataset.from_dict({"n": range(40)})

    def stream():
        return table.to_iterable_dataset(num_shards=5).map(lambda row: mapped.append(row["n"]) or row)

    first = read_until(folder, stream(), crash_at=8)
    mapped.clear()
    assert first + read_until(folder, stream()) == list(range(40))
    assert min(mapped) >= 24


def test_a_stream_that_gives_other_samples_at_a_resume_is_refused(folder):
    def unseeded():
        return iter(random.SystemRandom().sample(range(10**9), 40))

    read_until(folder, unseeded(), crash_at=3)
    with pytest.raises(FolderRefused, match="gives other samples there"):
        read_until(folder, unseeded())


def sharded_by_the_script(folder, *, own_loader):
    stream = grid.Stream(0.0, dist.get_rank(), dist.get_world_size())
    with Session(folder) as session:
        for batch in session.batches(*([StatefulDataLoader(stream, 4)] if own_loader else [stream, 4])):
            note("samples", batch["index"].tolist())
            signal_self()
            session.save()


def test_a_stream_that_shards_itself_by_rank_is_not_shared_out_again(launch):
    attempt = launch(sharded_by_the_script, 2, own_loader=False)
    assert "the ranks get different samples" in refusal_of(attempt, "SessionError")
    assert attempt.notes("samples") == []


def test_a_ranks_own_loader_is_refused_at_another_size_and_in_an_elastic_job(launch):
    elastic = launch(sharded_by_the_script, 2, own_loader=True, env={ELASTIC_VARIABLE: "1"})
    assert "this job is elastic" in refusal_of(elastic)
    launch(sharded_by_the_script, 2, own_loader=True).ends_with(143)
    resized = launch(sharded_by_the_script, 1, own_loader=True)
    assert "cannot go on at another size" in refusal_of(resized)
    assert elastic.notes("samples") == resized.notes("samples") == []


class Files(IterableDataset):
    def __iter__(self):
        files = [range(first, first + 6) for first in range(0, 24, 6)]
        return itertools.chain(*files[dist.get_rank() :: dist.get_world_size()])


def loader_among_the_objects(folder, stop, workers=0):
    loader, seen = StatefulDataLoader(Files(), 2, num_workers=workers), []
    with Session(folder, loader=loader, seen=seen, save_every=1, reshard={"seen": joined}) as session:
        batches = iter(loader)
        for _ in session.steps(6):
            seen += next(batches).tolist()
            stop()
    return seen


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdatas_loader_among_the_objects_resumes_at_one_size_only(launch, tmp_path, workers):
    seen = assert_stops_change_nothing(launch, loader_among_the_objects, 2, workers=workers)
    assert seen == [*range(6), *range(12, 18)]
    launch(loader_among_the_objects, 2, stop=signal_self, folder=tmp_path / "resized").ends_with(143)
    resized = launch(loader_among_the_objects, 1, stop=signal_self, folder=tmp_path / "resized")
    assert "each rank has its own loader" in refusal_of(resized)


def shuffling_loader(folder, stop, workers):
    torch.manual_seed(0)
    loader = DataLoader(
        grid.Indexes(1.0), 16, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    seen = []
    with Session(folder, seen=seen) as session:
        for _ in session.epochs(2):
            for batch in session.batches(loader):
                seen.append([batch["index"].tolist(), batch["noise"].tolist(), torch.rand(()).item()])
                stop()
    return seen


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffling_loader_keeps_its_order_and_its_augmentation(launch, workers):
    seen = assert_stops_change_nothing(launch, shuffling_loader, workers=workers)
    assert len({tuple(indexes) for indexes, _, _ in seen}) == 6
    assert len(set(joined(noise for _, noise, _ in seen))) == 2 * grid.SAMPLES


def test_an_iterator_is_not_read_by_two_loops(folder):
    stream = iter(range(8))
    with pytest.raises(SessionError, match="give each a new one"), Session(folder) as session:
        [next(session.batches(stream, 2)) for _ in session.epochs(2)]
