"""What the tests share."""

import time
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
DIGITS = CHECKOUT / "examples/digits.py"


def until(condition, what="the condition", seconds=90):
    """The first true value of `condition()`."""
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < seconds, f"timed out waiting for {what}"
        time.sleep(min(0.05 + waited / 10, 0.3))  # A long wait leaves the cores to the other tests.
    return value


def upstream_file(name):
    """A file of the replaced tools' own, if they lie beside the checkout. It is not ours to ship."""
    path = CHECKOUT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"upstream's {name} is not beside the checkout")
    return path
