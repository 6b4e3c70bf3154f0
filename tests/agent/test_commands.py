"""Which commands start warm, what their ranks run, and how many there are."""

import itertools
import os
import shlex
import subprocess

import pytest

from tests.agent.harness import PYTHON, write
from torchrelay.agent.command import launchers, shell
from torchrelay.agent.command.environment import ranks_to_start
from torchrelay.agent.command.parser import parse_command
from torchrelay.protocol.launch import AgentSettings


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    files = {
        "bin/torchrun": "#!/venv/bin/python3\n",
        "bin/tool": "#!/venv/bin/python3 -s\n",
        "bin/accelerate": "#!/venv/bin/python3\n",
        "bin/isolated": "#!/venv/bin/python3 -I\n",
        "launch.sh": "set -e\ntorchrun train.py",
        "sub/go.sh": '# It\'s here.\ncd "$(dirname "$0")"\nif true; then . ./inner.sh; fi',
        "sub/inner.sh": 'RUN="torchrun --standalone"\nA=1 $RUN \\\n t.py 2>&1 | tee log',
        "entry.sh": 'exec "$@"',
        "circle.sh": "sh circle.sh",
        "plain.sh": "# Not torchrun.\npip install deepspeed accelerate\npython train.py --deepspeed ds.json",
    }
    write(tmp_path, files)
    for program in (tmp_path / "bin").iterdir():
        program.chmod(0o755)
    monkeypatch.chdir(tmp_path)


def read(line):
    return parse_command(shlex.split(line), {"PATH": "bin", "GPUS": "4", "SPACED": "a b"})


@pytest.mark.parametrize(
    ("line", "rank_1"),
    [
        ("python -u -W ignore train.py -m x", "python -u -W ignore train.py -m x"),
        ("python3.11 -m pkg.train -u", "python3.11 -m pkg.train -u"),
        ("sh -c 'python train.py --lr 0.1'", "python train.py --lr 0.1"),
        ("bash -ec 'cd bin && A=1 exec python train.py $GPUS'", "python train.py 4"),
        ("torchrun --nnodes=2 --rdzv_id 1 --standalone train.py -m", "/venv/bin/python3 -u train.py -m"),
        ("torchrun train.py -- --r=16 -- a", "/venv/bin/python3 -u train.py --r=16 -- a"),
        ("""sh -ec 'export A=1 && exec python t.py -a "$@" -z' go.sh b '$c'""", "python t.py -a b $c -z"),
        ("tool fit -m", "tool fit -m"),
        ("torchrun train.py --r=16", "/venv/bin/python3 -u train.py --r=16"),
        ("torchrun --nproc 2 -m pkg.train", "/venv/bin/python3 -u -m pkg.train"),
        ("sh -c 'torchrun --node_rank $RANK --master-addr=${MASTER_ADDR} t.py'", "/venv/bin/python3 -u t.py"),
        ("python /venv/bin/torchrun --nproc-per-node 2 train.py", "python -u train.py"),
        ("python -m torch.distributed.run train.py", "python -u train.py"),
        ("python -m torch.distributed.launch train.py a", "python -u train.py --local-rank=1 a"),
        ("python -m torch.distributed.launch --use_env train.py a", "python -u train.py a"),
    ],
)
def test_commands_that_start_warm(line, rank_1):
    command = read(line)
    assert (command.cold_reason, command.words_for(1)) == ("", rank_1.split())


@pytest.mark.parametrize(
    ("line", "runs_launcher"),
    [
        ("./train", False),
        ("isolated fit", False),
        ("""sh -c 'python t.py a"$@"' go.sh b""", False),
        ("python -c pass", False),
        ("python -I train.py", False),
        ("bash -lc 'python train.py'", False),
        ("sh -c 'python train.py --rank $RANK'", False),
        ("sh -c 'python train.py $SPACED'", False),
        ("sh -c 'python train.py *.csv'", False),
        ("sh -c 'python train.py > log'", False),
        ("sh -c 'python a.py && python b.py'", False),
        ("sh -c 'python a.py\npython b.py'", False),
        ("sh -c 'MASTER_PORT=1 python train.py'", False),
        ("sh -c 'cd missing && python train.py'", False),
        ("sh plain.sh", False),
        ("sh -c 'python who.py --launcher torchrun 2>&1'", False),
        ("""sh -c "echo 'no; torchrun needed'; python a.py" """, False),
        ("sh -c 'cat launch.sh; which torchrun; timeout 9 python a.py torchrun'", False),
        ("sh -c 'uv pip install deepspeed tqdm; python a.py'", False),
        ("sh circle.sh", False),
        ("sh launch.sh", True),
        ("sh -c 'cd sub && sh go.sh'", True),
        ("bash -eo pipefail sub/go.sh", True),
        ("./entry.sh torchrun train.py", True),
        ("conda run -n x torchrun train.py", True),
        ("bash -lc '$PYTHON -m torch.distributed.run train.py'", True),
        ("sh -c 'true; python -u bin/torchrun train.py'", True),
        ("python bin/accelerate launch train.py", True),
        ("sh -c 'pip install x; torchrun train.py'", True),
        ("torchrun --log-dir logs train.py", True),
        ("accelerate launch train.py", True),
        ("python -m accelerate.commands.launch train.py", True),
        ("deepspeed train.py", True),
    ],
)
def test_commands_that_run_untouched_and_cold(line, runs_launcher):
    command = read(line)
    assert command.cold_reason
    assert (command.words_for(1), command.runs_launcher) == (shlex.split(line), runs_launcher)


@pytest.mark.parametrize("variables", [{}, {"PET_MODULE": "1"}, {"PET_NO_PYTHON": "1", "PET_MODULE": "0"}])
def test_torchruns_arguments_are_read_as_its_own_parser_reads_them(monkeypatch, variables):
    from torch.distributed.run import get_args_parser

    def refuse(message):
        raise ValueError(message)

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    parser = get_args_parser()
    parser.error = refuse
    flags = [
        "",
        "-m",
        "--mod",
        "--no_python",
        "--nproc_per_node 2",
        "--nproc-per=3 --standalone",
        "--nnodes 1",
    ]
    later = ["--", "--r=16", "-m", "--nnodes=2", "a", ""]
    endings = [each for count in range(4) for each in itertools.product(later, repeat=count)]
    compared = 0
    for first, dashes, ending in itertools.product(flags, ([], ["--"]), endings):
        words = [*first.split(), *dashes, "train.py", *ending]
        ours = launchers.parse_torchrun(words, variables)
        try:
            theirs = parser.parse_args(words)
        except ValueError:
            assert "--r=16" in words
            continue
        compared += 1
        assert (ours.program, ours.arguments) == (theirs.training_script, theirs.training_script_args), words
        assert ("module" in ours.flags, "no-python" in ours.flags) == (theirs.module, theirs.no_python), words
        assert ours.flags.get("nproc-per-node", "1") == theirs.nproc_per_node, words
    assert compared > 2000


def test_a_console_script_is_forked_from_its_own_python(tmp_path):
    program = read("tool fit").program
    assert program == (["/venv/bin/python3", "-s"], str(tmp_path / "bin/tool"), False, ["fit"])


def test_no_python_replaces_the_launcher_but_is_cold():
    command = read("torchrun --no-python ./train a")
    assert (command.words, command.program, command.runs_launcher) == (["./train", "a"], None, False)


@pytest.mark.parametrize(
    "words", [r"""a\ b 'c "$X' "d $X \$ \a \"" '' e"f"'g' """, "--x=${X}y \\\n  z\\\nz", '"$SPACED" é X=1']
)
def test_words_are_read_as_the_shell_reads_them(words):
    known = {"X": "1", "SPACED": "a  b"}
    printed = subprocess.check_output(["/bin/sh", "-c", f"printf '%s\\0' {words}"], env=known, text=True)
    assert shell.simplify(f"run {words}", known).words[1:] == printed.split("\0")[:-1]


@pytest.mark.parametrize(
    ("line", "settings", "variable", "ranks"),
    [
        ("sh -c 'torchrun --nproc_per_node=$GPUS t.py'", {"nproc_per_node": "2"}, "3", 4),
        ("python t.py", {"nproc_per_node": "2", "gpus": 8}, "3", 2),
        ("python t.py", {"gpus": 8}, "3", 3),
        ("python t.py", {"gpus": 8}, "", 8),
        ("python t.py", {"nproc_per_node": "auto"}, "", 1),
        ("python t.py", {"nproc_per_node": "cpu", "cores": 5}, "", 5),
        ("sh launch.sh", {"gpus": 8}, "", 1),
    ],
)
def test_ranks_per_pod(monkeypatch, line, settings, variable, ranks):
    monkeypatch.setenv("PET_NPROC_PER_NODE", variable)
    assert ranks_to_start(read(line), AgentSettings("", "", 0, "", **settings)) == ranks


def torch_with(cuda, others):
    """A stand-in that notes who asked it."""
    return f"""
        import os, types
        def counter(count):
            return types.SimpleNamespace(device_count=lambda: os.environ.update(ASKED="yes") or count)
        cuda, accelerator = counter({cuda}), counter({others})
    """


@pytest.mark.parametrize(
    ("torch", "settings", "ranks"),
    [
        pytest.param(torch_with(3, 3), {}, 3, id="CUDA or ROCm"),
        pytest.param(torch_with(0, 2), {"warm_start": False}, 2, id="another accelerator"),
        pytest.param(torch_with(0, 0), {}, 1, id="the resource is no accelerator"),
        pytest.param(torch_with(3, 3), {"nproc_per_node": "2"}, 2, id="a number comes first"),
    ],
)
def test_a_child_counts_the_devices_that_the_spec_does_not_tell(pod, installed, torch, settings, ranks):
    text = "import os, torch\nprint(os.environ['LOCAL_WORLD_SIZE'], os.environ.get('ASKED'))"
    agent = pod(
        [PYTHON, "t.py"], {"t.py": text}, env=installed({"torch.py": torch}), counts_gpus=True, **settings
    )
    assert agent.run(lines=ranks) == [f"{ranks} None"] * ranks
    assert {report.ranks for report in agent.coordinator.reports if report.ready} == {ranks}


def test_a_launcher_is_told_the_counted_devices(pod, installed):
    env = installed({"torch.py": torch_with(3, 3)})
    agent = pod(["sh", "torchrun"], {"torchrun": "echo $PET_NPROC_PER_NODE"}, env=env, counts_gpus=True)
    assert agent.run(lines=1) == ["3"]


def test_a_pod_whose_devices_cannot_be_counted_says_so(pod, installed):
    agent = pod(["true"], env=installed({"torch.py": "raise OSError('no libcuda')"}), counts_gpus=True)
    assert agent.ready().ranks == 1
    agent.wait(lambda: "no libcuda" in agent.stderr and "set --nproc-per-node" in agent.stderr)


def test_a_bad_rank_count_is_refused_in_one_line(pod):
    agent = pod(["true"], nproc_per_node="many")
    assert (agent.process.wait(), agent.stderr.count("\n")) == (1, 1)
    assert "nproc-per-node is 'many'" in agent.stderr


def test_a_shells_directory_and_variables_reach_a_warm_rank(pod):
    text = "import os, sys\nprint(os.getcwd()[-3:], os.environ['A'], os.environ['B'], *sys.argv[1:])"
    line = f"cd src && export A=1 && B=$A$A {PYTHON} -m torch.distributed.launch --nproc_per_node 2 t.py x"
    agent = pod(["sh", "-c", line], {"src/t.py": text})
    assert sorted(agent.run(lines=2)) == ["src 1 11 --local-rank=0 x", "src 1 11 --local-rank=1 x"]
    assert agent.report.cold_reason == ""


def test_a_launcher_runs_once_and_is_told_where_to_meet(pod):
    files = {"torchrun": "echo $PET_NNODES $PET_NODE_RANK $PET_NPROC_PER_NODE $PET_MASTER_PORT $PET_RDZV_ID"}
    agent = pod(["sh", "torchrun"], files, gpus=4, env={"PET_RDZV_ID": "old", "PATH": os.defpath})
    assert agent.run(lines=1, pods=3, pod_rank=2, master_port=9) == ["3 2 4 9"]


@pytest.mark.parametrize(
    ("line", "ranks", "is_warm"),
    [("torchrun train.py", 4, True), ("python train.py", 1, True), ("tune run recipe", 1, False)],
)
def test_where_ranks_need_a_launcher_only_torchrun_starts_several(line, ranks, is_warm):
    command = parse_command(line.split(), {"PATH": "bin"}, needs_launcher=True)
    settings = AgentSettings("uid", "host", 1, "scratch", nproc_per_node="4")
    assert (ranks_to_start(command, settings), not command.cold_reason) == (ranks, is_warm)
