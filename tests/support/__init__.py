"""What the tests share."""

import time
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
DIGITS = CHECKOUT / "examples/digits.py"


def until(condition, what="the condition", seconds=90):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


def upstream_file(name):
    """A file of the replaced tools' own, if they lie beside the checkout. It is not ours to ship."""
    path = CHECKOUT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"upstream's {name} is not beside the checkout")
    return path
