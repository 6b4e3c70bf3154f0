"""A pytest plug-in: the `blocks` fixture, and the rule that a test uses all of its blocks."""

from pathlib import Path

import pytest

from tests.manual.blocks import Blocks
from tests.manual.pages import blocks_naming
from tests.manual.shell import Shell


@pytest.fixture
def blocks(request, monkeypatch, tmp_path, tmp_path_factory):
    """The manual's blocks that name this test. See `tests/manual/__init__.py`."""
    # Through monkeypatch either way, which so undoes a block's `cd`.
    monkeypatch.chdir(tmp_path if Path.cwd() == request.config.invocation_params.dir else Path.cwd())
    shell = Shell(tmp_path_factory.mktemp("shell"))
    yield Blocks(blocks_naming(request.node.name, request.node.originalname), shell)
    shell.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    outcome = yield
    if (blocks := getattr(item, "funcargs", {}).get("blocks")) and blocks.unused:
        pytest.fail(f"the test did not use {', '.join(blocks.unused)}", pytrace=False)
    return outcome
