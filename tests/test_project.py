"""The repository's own configuration, checked by the tools that read it."""

import os
import subprocess
import sys

import pytest

from tests.lab import tools
from tests.support import CHECKOUT


def test_actionlint_accepts_the_workflows():
    if not (actionlint := tools.find("actionlint")):
        missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        missing("actionlint is missing; run 'python -m tests.lab install'")
    workflows = list(CHECKOUT.glob(".github/workflows/*.yml"))
    done = subprocess.run([actionlint, *workflows], capture_output=True, text=True)
    assert (bool(workflows), done.returncode, done.stdout) == (True, 0, "")


def test_pre_commit_accepts_its_configuration():
    command = [sys.executable, "-m", "pre_commit", "validate-config", CHECKOUT / ".pre-commit-config.yaml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
