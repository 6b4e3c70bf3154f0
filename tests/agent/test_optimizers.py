"""Which optimizer steps count as training steps."""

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
