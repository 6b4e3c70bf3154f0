"""Which optimizer steps count as training steps."""

from itertools import pairwise

import pytest

from torchrelay.agent.rank.optimizers import StepDetector


class Optimizer:
    pass


@pytest.mark.parametrize(
    ("steps", "counted"),
    [
        pytest.param("aaa", "aaa", id="one optimizer"),
        pytest.param("ababab", "a.a.a.", id="two in turn"),
        pytest.param("abcdabcd", "a...a...", id="one for each parameter"),
        pytest.param("aaabaaab", "aaa.aaa.", id="a critic, and then a generator"),
        pytest.param("abbbabbb", "a.bb.bbb", id="the second steps more often"),
        pytest.param("aabbb", "aa.bb", id="one training after another"),
        pytest.param("***", "***", id="a new one for each step"),
    ],
)
def test_one_optimizer_counts(steps, counted):
    detector, kept = StepDetector(), {name: Optimizer() for name in steps if name != "*"}
    assert (
        "".join(name if detector.ends_step(kept.get(name, Optimizer())) else "." for name in steps) == counted
    )


@pytest.mark.parametrize(
    ("steps", "cycles"),
    [
        pytest.param("a" * 5, [1, 1, 1, 1], id="one optimizer"),
        pytest.param("ab" * 5, [2, 2, 2, 2], id="two in turn"),
        pytest.param("aaaaab" * 4, [1, 1, 1, 1, 2, 6, 6], id="five of a critic, and one of a generator"),
        pytest.param("abb" * 4, [2, 2, 3, 3], id="the second steps more often"),
        pytest.param("ab" + "a" * 19, [2, 16, 1, 1], id="the other steps only once"),
    ],
)
def test_a_cycle_has_every_optimizers_turn(steps, cycles):
    detector, kept = StepDetector(), {name: Optimizer() for name in steps}
    ends = [at for at, name in enumerate(steps) if detector.ends_step(kept[name]) and detector.ends_cycle]
    assert [later - earlier for earlier, later in pairwise(ends)] == cycles
