"""Whole programs, each in a Python of its own: upstream's notebook as written, and one of ours."""

import re
import subprocess
import sys

import pytest

from tests.support import CHECKOUT, DIGITS, upstream_file
from tests.support.digits import assert_trained

NOTEBOOK_IMAGE = "gcr.io/kubeflow-ci/pytorch-dist-mnist-test:v1.0"
# Runs each cell as a notebook would, showing the value of its last line.
KERNEL = """
import ast, sys
scope = {}
for number, cell in enumerate(sys.argv[1:], start=1):
    *body, last = ast.parse(cell).body
    exec(compile(ast.Module(body, []), "cell", "exec"), scope)
    print(f"Out[{number}]:", flush=True)
    exec(compile(ast.Interactive([last]), "cell", "single"), scope)
"""


def notebook_cells():
    """The text is a page's: prose stands between the cells, in lines that start with a capital."""
    text = upstream_file("sources/kubeflow-sdk-notebook.txt").read_text()
    cells = re.split(r"In \[[\d ]+\]:\n?", text)[1:-1]
    return ["\n".join(line for line in cell.splitlines() if not line[:1].isupper()) for cell in cells]


def run_python(*arguments):
    done = subprocess.run(
        [sys.executable, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=CHECKOUT,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def check_notebook(cells):
    assert len(cells) == 10
    out = re.split(r"Out\[\d+\]:\n", run_python("-c", KERNEL, *cells))
    assert "'name': 'pytorch-dist-mnist-gloo'" in out[4]
    assert "'cleanPodPolicy': 'None'" in out[5]
    assert out[6] in ("'Created'\n", "'Running'\n")
    header, *rows = map(str.split, out[7].splitlines())
    assert header == ["NAME", "STATE", "TIME"]
    assert [row[1] for row in rows][-1] == "Succeeded"
    assert out[8] == "True\n"
    assert out[9].startswith("The logs of Pod pytorch-dist-mnist-gloo-master-0:\n ")
    assert "all 2 ranks hold identical weights" in out[9]
    assert "'status': 'Success'" in out[10]


@pytest.mark.soak
@pytest.mark.exclusive  # Works in the default namespace.
def test_upstreams_notebook_on_a_cluster(cluster):
    cluster.lab.image(NOTEBOOK_IMAGE, "python", str(DIGITS))
    check_notebook(notebook_cells())


def test_upstreams_notebook_with_no_cluster_given_a_command():
    command = f"command=['python', {str(DIGITS)!r}],\nargs="
    check_notebook([cell.replace("args=", command) for cell in notebook_cells()])


def test_the_sdk_example(local):
    assert_trained(run_python("examples/kubeflow_sdk.py"), 2)
    assert local.client.list() == []
