"""`make gpu-check`, on the CPU."""

import os
import re
import subprocess
import sys
import venv

import pytest

from gpu_check.checks import CHECKS
from tests.support import CHECKOUT

# torchrelay's dependencies that a machine for GPU work seldom has, and that the check carries no wheel of.
ABSENT = (
    "argcomplete",
    "cloudpickle",
    "cryptography",
    "kubernetes",
    "platformdirs",
    "prometheus_client",
    "uvloop",
)


def gpu_check(*arguments, python=sys.executable, **variables):
    command = ["make", "--silent", "gpu-check", f"PYTHON={python}", f"ARGS={' '.join(arguments)}"]
    return subprocess.run(command, cwd=CHECKOUT, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("only", ["snapshot", pytest.param("", marks=pytest.mark.soak, id="all")])
def test_the_checks_pass_on_the_cpu(tmp_path, only):
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    done = gpu_check("--cpu", only and f"--only={only}", PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stdout + done.stderr
    passed = re.findall(r"^(\S+) +ok ", done.stdout, re.MULTILINE)
    assert passed == ([only] if only else [check.name for check in CHECKS])
    assert only or re.search(r"[\d.]+ s, and under torchrun [\d.]+ s", done.stdout)


def test_with_no_gpu_it_says_so_and_fails():
    done = gpu_check()
    assert (done.returncode, done.stdout) == (2, "")
    assert "no GPU" in done.stderr
    assert "ARGS=--cpu" in done.stderr


def test_a_python_without_torch_is_named(tmp_path):
    venv.create(tmp_path, symlinks=True)
    done = gpu_check("--cpu", python=tmp_path / "bin/python", PYTHONPATH="")
    assert done.returncode == 2
    assert f"{tmp_path}/bin/python has no torch" in done.stderr


def test_a_wrong_outcome_fails_its_row_and_the_command(tmp_path):
    (tmp_path / "torch.py").write_text("raise RuntimeError('a broken installation')")
    done = gpu_check("--cpu", "--only=stacks", PYTHONPATH=str(tmp_path))
    assert done.returncode != 0
    assert re.search(r"^stacks +FAILED ", done.stdout, re.MULTILINE)
    assert "a broken installation" in done.stderr
