"""`run` starts a module, a shell script or another program, and explains a file that it left out."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.backends import refusal

TRAIN = """
import os, pathlib, sys
from pkg.reading import read
pathlib.Path(sys.argv[1], "rank-" + os.environ["RANK"]).write_text(" ".join([read(), *sys.argv[2:]]))
"""
FILES = {
    "pkg/train.py": TRAIN,
    "pkg/reading.py": "def read():\n    return open('data/rows.txt').read()",
    "data/rows.txt": "rows",
    ".gitignore": "data/",
    "go.sh": '#!/bin/sh\nset -e\nexport A=1\nexec python -m pkg.train "$@"\n',
    "long.sh": '#!/bin/sh\necho starting\npython -m pkg.train "$@"\n',
}
UV = str(Path(sys.executable).with_name("uv"))


def run(project, *words, **options):
    flags = ["--name=train", f"--image={BASE_IMAGE}", "--output=results:/results", "--retry=0"]
    return project.backend.cli("run", *flags, *words, **options)


@pytest.mark.parametrize(
    ("words", "is_warm"),
    [
        pytest.param(["go.sh"], True, id="a simple shell script"),
        pytest.param(["-m", "pkg.train"], True, id="a module", marks=pytest.mark.soak),
        pytest.param(["long.sh"], False, id="another shell script", marks=pytest.mark.soak),
        pytest.param(
            ["--", UV, "run", "--offline", "-m", "pkg.train"], False, id="uv", marks=pytest.mark.soak
        ),
    ],
)
def test_a_package_with_ignored_data_runs(backend, project_in, words, is_warm):
    project = project_in(backend)
    project.write(FILES)
    run(project, "--workers=2", "--include=data", *words, "$(TORCHRELAY_OUTPUT)", "$(HOME) $$ 'a'")
    assert [(project.output() / f"rank-{rank}").read_text() for rank in (0, 1)] == ["rows $(HOME) $$ 'a'"] * 2
    assert (backend.job().supervision.attempt.cold_reason == "") == is_warm
    row = backend.cli("list", "-o", "wide").stdout.splitlines()
    assert row[0].split()[-3:] == ["STEP", "RESTARTS", "COMMAND"]
    assert "'$(HOME) $$ " in row[1]


def test_why_names_a_file_that_was_left_out(cluster, project_in):
    project = project_in(cluster)
    project.write(FILES)
    assert "--output" in refusal("run", f"--image={BASE_IMAGE}", "go.sh", "$(TORCHRELAY_OUTPUT)")
    failed = run(project, "--no-warm-start", "-m", "pkg.train", "$(TORCHRELAY_OUTPUT)", code=1)
    assert "data was left out of the shipped files" in failed.stderr
    why = json.loads(cluster.cli("why", "train", "-o", "json").stdout)
    assert (why["kind"], why["subject"]) == ("NotShipped", "data")
    assert "--include data" in why["advice"]


def test_code_that_does_not_compile_leaves_the_old_job_running(local, project_in):
    project = project_in(local)
    project.write(
        {"train.py": "import helper", "helper.py": "import os, time\nprint(os.getpid())\ntime.sleep(600)"}
    )
    project.run("--detach", "--no-warm-start")
    pid = int(until(lambda: local.cli("logs", "train", code=None).stdout, "its output"))
    project.write({"helper.py": "def broken(:"})
    assert "helper.py, line 1, does not compile" in project.run("--replace", code=1).stderr
    os.kill(pid, 0)
    assert local.job().state == "Running"
