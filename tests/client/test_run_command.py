"""The command that `run` makes of a script, a module or a program, and the check of its syntax."""

import shlex
import shutil
from pathlib import Path

import pytest

from tests.client.test_shipping import folder, pod, write  # noqa: F401
from torchrelay import TorchrelayError
from torchrelay.cli.commands.run import build
from torchrelay.cli.parser import parse
from torchrelay.client.shipping import ship
from torchrelay.client.syntax_check import check_syntax
from torchrelay.dialects.expansion import expand


def built(line):
    return build(parse(["run", "--image=i", *shlex.split(line)]))


def command(job):
    return [
        expand(word, {"TORCHRELAY_OUTPUT": "/o", "A": "1"}) for word in pod(job)["containers"][0]["command"]
    ]


@pytest.mark.parametrize(
    ("line", "words", "stem"),
    [
        ("-m pkg.train --workers 2 -- -m", "python -m pkg.train --workers 2 -- -m", "pkg-train"),
        ("--workers 2 -mpkg", "python -m pkg", "pkg"),
        ("train.py -m x", "python train.py -m x", "train"),
        ("-- uv run train.py --lr 1", "uv run train.py --lr 1", "train"),
        ("-- trl sft", "trl sft", "trl"),
        ("-- /bin/sh -c true", "/bin/sh -c true", "sh"),
        (
            "train.py '$(TORCHRELAY_OUTPUT)/a' '$$$(TORCHRELAY_OUTPUT)$(A)' 'a$'",
            "python train.py /o/a '$$/o$(A)' a$",
            "train",
        ),
    ],
)
def test_modules_and_commands(line, words, stem):
    job = built(line)
    assert command(job) == command(ship(job, Path.cwd())[0]) == shlex.split(words)
    assert job.name[:-6] == stem


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("go", "print(1)", "python go"),
        ("go", "#!/opt/bin/python3\n", "python go"),
        ("go", "#!/usr/bin/env -S perl -w\n", "perl -w go"),
        ("go.sh", "a\nb", "sh go.sh"),
        ("go.sh", "#!/bin/bash -x\npython t.py", "bash -x go.sh"),
        ("go.sh", "#!/usr/bin/env bash\npython t.py | tee log", "bash go.sh"),
        ("go.sh", "cd sub\npython t.py", "sh go.sh"),
        ("go.sh", "export A='1\n2'\npython t.py", "sh go.sh"),
        ("go.sh", "# Not continued \\\nexit\npython t.py", "sh go.sh"),
        ("go.sh", 'python "$(dirname "$0")/t.py"', "sh go.sh"),
        (
            "go.sh",
            '#!/bin/sh\n\n# Train.\npython t.py \\\n "$@"\n',
            """sh -c 'python t.py \\\n "$@"' go.sh""",
        ),
        (
            "go",
            "#!/bin/bash\nset -euo pipefail\ncd sub\nexport A=1\nexec python t.py",
            "bash -euc 'cd sub && export A=1 && exec python t.py' go",
        ),
    ],
)
def test_a_script_runs_under_its_own_interpreter_and_a_simple_one_can_start_warm(name, text, words):
    write(name, content=text.encode())
    assert command(built(f"{name} 'a b'")) == [*shlex.split(words), "a b"]


def test_a_binary_is_not_looked_for_on_the_path():
    shutil.copy("/bin/true", "true")
    assert (
        command(built("true")) == command(ship(built(str(Path.cwd() / "true")), Path.cwd())[0]) == ["./true"]
    )


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("-m", "not a module's name"),
        ("-m train.py", "write one like package.train"),
        ("uv run train.py", "put -- before a command"),
        ("-- missing.py", "check the path"),
        ("--", "no script was given"),
        ("windows.sh", "dos2unix"),
        ("binary", "chmod"),
        ("-- A=1 python train.py", "--env"),
        ("-- 'python train.py'", "unquoted"),
    ],
)
def test_what_cannot_run_is_refused(line, advice):
    write("windows.sh", content=b"#!/bin/sh\r\npython train.py\r\n")
    write("binary", content=b"\x7fELF")
    with pytest.raises(TorchrelayError, match=advice):
        built(line)


PROJECT = {
    "train.py": "def late():\n    import helper",
    "helper.py": "from pkg.sub import deep",
    "pkg/__main__.py": "from . import model",
    "pkg/model.py": "import os, pkg",
    "pkg/sub/deep.py": "from ..model import x",
    "old/unused.py": "print 'Python 2'",
    "simple.sh": "python train.py",
    "long.sh": "echo a\npython -m pkg",
}


@pytest.mark.parametrize(
    ("line", "broken"),
    [
        ("train.py old/unused.py", "train.py"),
        ("train.py", "pkg/model.py"),
        ("-- python -u -W ignore train.py", "helper.py"),
        ("-m pkg", "pkg/model.py"),
        ("simple.sh", "helper.py"),
        ("long.sh", "pkg/__main__.py"),
        ("long.sh", "long.sh"),
        ("-- uv run train.py", "pkg/sub/deep.py"),
    ],
)
def test_only_the_code_that_a_command_reaches_must_compile(line, broken):
    for name, text in PROJECT.items():
        write(name, content=text.encode())
    check_syntax(built(line).args, Path.cwd())
    write(broken, content=b"if x; then\n" if broken.endswith(".sh") else b"\nreturn 1")
    with pytest.raises(TorchrelayError, match=rf"{broken}.*\b2\b.*the old job is left running"):
        check_syntax(built(line).args, Path.cwd())


def test_a_script_or_a_module_of_the_project_must_exist():
    write("pkg/model.py")
    for line in ("-m pkg.typo", "-m pkg", "-- python typo.py"):
        with pytest.raises(TorchrelayError, match="the old job is left running"):
            check_syntax(built(line).args, Path.cwd())
    for line in ("-m pkg.model", "-m installed.train", "-- python /in/the/image.py"):
        check_syntax(built(line).args, Path.cwd())
