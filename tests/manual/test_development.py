"""The commands of docs/development.md. They start clusters of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import why_unavailable
from tests.support import CHECKOUT


@pytest.mark.soak
def test_a_cluster_by_hand(blocks, tmp_path, monkeypatch):
    if reason := why_unavailable():
        pytest.skip(reason)
    kept = tmp_path / "kept"
    monkeypatch.chdir(CHECKOUT)
    for name in [name for name in os.environ if name.startswith("PYTEST_")]:
        monkeypatch.delenv(name)
    blocks.fill({"/tmp/lab": str(kept), ".venv/bin": str(Path(sys.executable).parent)})
    try:
        output = blocks.run()
        assert " passed" in output
        assert "pytorchjobs.kubeflow.org applied" in output
        assert not kept.exists()
        assert blocks.run().count(" Ready ") == 3
        assert not (kept / "lab").exists()
    finally:
        down = [sys.executable, "-m", "tests.lab", "down"]
        subprocess.run(down, env=os.environ | {"LAB_STATE": str(kept / "lab")}, check=True)
