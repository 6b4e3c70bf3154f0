"""Any script of the grid, interrupted at random, ends as it would have undisturbed or is refused in time."""

import itertools
import os
import random

import pytest

from tests.train.grid import DATA, EPOCHS, LOOPS, OWN_LOADERS, SAMPLES, STATES, train

SEED = os.environ.get("GRID_SEED", "0")
GRID = [
    (state, data, loop)
    for state, data, loop in itertools.product(STATES, DATA, LOOPS)
    if not (loop == "micro_batch" and DATA[data] in OWN_LOADERS)  # Those form their own batches.
]


def covering_sample(chance):
    """Return scripts of the grid that have each kind of state, data and loop among them."""
    chosen, unseen = [], {*STATES, *DATA, *LOOPS}
    while unseen:
        chosen.append(max(chance.sample(GRID, len(GRID)), key=lambda each: len(unseen.intersection(each))))
        unseen -= set(chosen[-1])
    return chosen


def scripts(name, soak_every=1):
    sample = covering_sample(random.Random(f"{SEED}/{name}"))
    chosen = dict.fromkeys([*sample, *GRID[::soak_every]])
    marked = [pytest.param(each, marks=() if each in sample else pytest.mark.soak) for each in chosen]
    return pytest.mark.parametrize("script", marked, ids="-".join)


def results_of(attempt):
    return [attempt.notes("result", rank)[0] for rank in range(len(attempt.ends_with(0).processes))]


def run_interrupted(launch, chance, sizes, **script):
    """Kill or stop an attempt at each size but the last. Return the last, or the first that is refused."""
    for size in sizes[:-1]:
        name, victim = chance.choice(["SIGKILL", "SIGTERM"]), chance.randrange(size)
        interrupt, save_every = (name, victim, chance.randrange(6)), chance.randint(1, 3)
        print(f"{size} ranks, saving every {save_every}: {interrupt}")
        attempt = launch(train, size, interrupt=interrupt, save_every=save_every, **script)
        codes = attempt.exit_codes()
        if set(codes) == {0} or is_refused(attempt):
            return attempt
        if name == "SIGTERM":
            attempt.ends_with(143)
        assert codes[victim] in (143, -9), attempt.log(victim)
    return launch(train, sizes[-1], **script)


def is_refused(attempt):
    return all(error and error.startswith("FolderRefused") for error in attempt.errors())


def assert_each_sample_once(results):
    assert all(each["times"] == [[1] * SAMPLES] * EPOCHS for each in results)


@scripts("one size")
def test_at_one_size_it_ends_bit_identical(launch, tmp_path, script):
    chance = random.Random(f"{SEED}/{script}")
    size = chance.choice(STATES[script[0]].sizes)
    arguments = dict(zip(("state", "data", "loop"), script, strict=True), noise=0.25)
    undisturbed = launch(train, size, folder=tmp_path / "undisturbed", **arguments)
    results = results_of(run_interrupted(launch, chance, [size] * 3, **arguments))
    assert_each_sample_once(results)
    assert results == results_of(undisturbed)


@scripts("memory", soak_every=7)
def test_resumed_from_memory_it_ends_bit_identical(launch, memory, folder, tmp_path, script):
    chance = random.Random(f"{SEED}/{script}/memory")
    size = chance.choice(STATES[script[0]].sizes)
    arguments = dict(zip(("state", "data", "loop"), script, strict=True), noise=0.25)
    undisturbed = launch(train, size, folder=tmp_path / "undisturbed", **arguments)
    arguments |= {"env": memory.env, "snapshot_budget": 1}
    # The first snapshot follows the second optimizer step, which with accumulation is in the eighth batch.
    kill = ("SIGKILL", chance.randrange(size), chance.randrange(9, 12))
    assert -9 in launch(train, size, interrupt=kill, **arguments).exit_codes()
    resumed = launch(train, size, **arguments)
    assert results_of(resumed) == results_of(undisturbed)
    assert "a snapshot in memory" in resumed.log()


@scripts("resized")
def test_resized_it_sees_each_sample_once_or_is_refused_before_a_step(launch, tmp_path, script):
    chance, state = random.Random(f"{SEED}/{script}/resized"), STATES[script[0]]
    first, second = chance.sample(state.sizes, 2)
    arguments = dict(zip(("state", "data", "loop"), script, strict=True), noise=0.0)
    last = run_interrupted(launch, chance, [first, second, first], **arguments)
    has_own_loader = DATA[script[1]] in OWN_LOADERS
    if is_refused(last):
        assert has_own_loader or not state.can_resize, last.errors()
        assert last.notes("batch") == []
        return
    results = results_of(last)
    assert_each_sample_once(results)
    if state.can_resize and not has_own_loader:
        undisturbed = launch(train, len(results), folder=tmp_path / "undisturbed", **arguments)
        for result, expected in zip(results, results_of(undisturbed), strict=True):
            assert result == {**expected, "weights": pytest.approx(expected["weights"], abs=1e-4)}
