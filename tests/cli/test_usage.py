"""Help, bad usage, and what the command line loads."""

import os
import subprocess
import sys

import pytest
import yaml

from tests.support.backends import TORCHRELAY, refusal, run_cli
from torchrelay.cli.commands import COMMANDS
from torchrelay.cli.render.output import print_table


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert (
        f"example:\n  torchrelay {command.removesuffix('job')}" in run_cli(*command.split(), "--help").stdout
    )


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["lsit"], "did you mean 'list'?"),
        (["get"], "required: NAME; see 'torchrelay get --help'"),
        (["list", "-o", "xml"], "use one of wide, json, yaml"),
        (["wait", "a", "--timeout", "10"], "write one like 30s"),
        (["logs", "a", "--since-time", "today"], "is not a time"),
        (["list", "-n", "Bad_Name"], "such as 'bad-name'"),
        (["apply", "--local", "-f", "missing.yaml"], "missing.yaml: cannot be read (No such file"),
        (["apply", "--local", "-f", "/"], "/: cannot be read (Is a directory"),
        (["apply", "--local", "-f", "/dev/zero"], "is larger than 3 MiB"),
        (["list", "--local", "--context", "a"], "give one or the other"),
        (["install"], "add --crds-only"),
    ],
)
def test_bad_usage_is_one_line(arguments, advice):
    assert advice in refusal(*arguments)


def test_the_crds_print_with_no_cluster():
    crds = yaml.safe_load_all(run_cli("install", "--crds-only", "--print").stdout)
    assert [crd["spec"]["group"] for crd in crds] == ["kubeflow.org", "training.kubedl.io"]


def test_a_closed_pipe_ends_a_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([TORCHRELAY, "list", "--local"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        pytest.param(
            '"$0" --local list >/dev/full',
            "cannot use the output",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full"),
        ),
        ('"$0" --local apply -f - <&-', "standard input"),
        ('mkdir gone; cd gone; rmdir ../gone; "$0" run "$0"', "the working directory is gone"),
    ],
)
def test_broken_surroundings_are_one_line(script, advice, tmp_path):
    assert advice in refusal("-c", script, TORCHRELAY, program="sh", cwd=tmp_path)


def test_escape_codes_in_a_table_stay_text(capsys):
    print_table({"NAME": ["\x1b[2Jé\n"]})
    assert capsys.readouterr().out == "NAME\n\\x1b[2Jé\\n\n"


def test_submit_loads_nothing_of_run():
    script = "import sys, torchrelay.cli.commands.submit; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "torchrelay.jobspec.builder" in loaded
    assert not loaded & {"concurrent.futures", "tarfile", "torchrelay.client.shipping"}


def test_the_command_line_loads_no_heavy_module():
    script = "import sys; from torchrelay.cli import main; main(['list', '--local']); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "torchrelay.client" in loaded
    assert not loaded & {"aiohttp", "argcomplete", "asyncio", "http.client", "kubernetes", "torch", "yaml"}
