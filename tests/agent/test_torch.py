"""With the real torch. Its import is slow, so tests share an agent, and keep their script's imports alike."""

import subprocess
import textwrap
from pathlib import Path

import pytest

from tests.agent.harness import TORCH_PYTHON, Pod, write
from tests.support import CHECKOUT
from torchrelay.plan.supervised.hangs import find_culprit

pytestmark = [pytest.mark.xdist_group("agent-torch"), pytest.mark.slow]

HEADER = """
import hashlib, os, random, time
import numpy.random, torch
import torch.distributed as dist
os.environ["CUDA_VISIBLE_DEVICES"] = ""
rank = int(os.environ["RANK"])
model = torch.nn.Linear(512, 512)
optimizer = torch.optim.Adam(model.parameters())
def step():
    model(torch.randn(512, 512)).square().mean().backward()
    optimizer.step()
"""
SEEDED = """
    torch.ones(1).sqrt()  # As a Session does: MKL's first call is imprecise if two threads race to it.
    torch.manual_seed(0)
    model.reset_parameters()
    for _ in range(3):
        step()
    print(hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest(), torch.get_num_threads())
"""


def program(body):
    return {"train.py": HEADER + textwrap.dedent(body)}


def shared_agent(tmp_path_factory, command):
    agent = Pod(tmp_path_factory.mktemp("pod"), command, program(""))
    try:
        assert agent.ready().cold_reason == ""
        fork_server = agent.fork_server()
        yield agent
        assert (agent.fork_server(), agent.report.cold_reason) == (fork_server, "")
    finally:
        agent.close()


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """One rank, and so with OMP_NUM_THREADS unset."""
    yield from shared_agent(tmp_path_factory, [TORCH_PYTHON, "train.py"])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    torchrun = str(Path(TORCH_PYTHON).with_name("torchrun"))
    yield from shared_agent(tmp_path_factory, [torchrun, "--nproc-per-node=2", "train.py"])


def test_a_seeded_script_gives_the_same_weights_warm_and_cold_with_all_threads(single, pod):
    cold = pod(
        [TORCH_PYTHON, "train.py"], warm_start=False, counts_gpus=True, env={"CUDA_VISIBLE_DEVICES": ""}
    )
    warm_weights = single.run(program(SEEDED), lines=1)
    assert warm_weights == single.run(lines=1) == cold.run(program(SEEDED), lines=1, world_size=2)
    assert (cold.report.ungrouped_ranks, single.report.ungrouped_ranks) == ([0], [])
    cold.wait(lambda: cold.stderr.count("no process group") == 1)
    assert (cold.scratch / "devices").read_text() == "0"
    assert None not in (cold.report.progress.stepped_at, single.report.progress.stepped_at)


def test_the_digits_example_gives_the_same_weights_warm_and_cold(pod):
    command = [TORCH_PYTHON, str(CHECKOUT / "examples/digits.py"), "--epochs=1"]
    warm, cold = (pod(command, nproc_per_node="2", warm_start=each) for each in (True, False))
    assert sorted(cold.run(lines=5)) == sorted(warm.run(lines=5))
    # On a busy machine, the import of torch takes long enough for a note.
    errors = [line for line in warm.stderr.splitlines() if "still waiting for the import" not in line]
    assert (warm.report.cold_reason, warm.report.ungrouped_ranks, errors) == ("", [], [])


def test_an_unseeded_script_draws_other_numbers_in_every_rank_and_attempt(single, pair):
    files = program("print(torch.rand(1, dtype=float).item(), numpy.random.rand(), random.random())")
    lines = [line for agent in (single, pair) * 2 for line in agent.run(files, lines=agent.report.ranks)]
    assert len(set(" ".join(lines).split())) == 3 * 6


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(single, method):
    body = f"""
        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, index):
                import torchrelay.train
                return index * index
        if __name__ == "__main__":
            from torch.utils.data import DataLoader
            loader = DataLoader(Squares(), 4, num_workers=1, multiprocessing_context="{method}")
            print(sum(batch.sum().item() for batch in loader))
    """
    assert single.run(program(body), lines=1) == ["140"]


def test_a_rank_waits_for_a_store_that_is_late_and_on_the_scripts_own_port(pair):
    body = """
        os.environ["MASTER_PORT"] = os.environ["TORCHELASTIC_MAX_RESTARTS"]
        import socket
        real_connect = socket.socket.connect
        def connect(self, address):
            open("probed", "w").close()
            real_connect(self, address)
        socket.socket.connect = connect
        while rank == 0 and not os.path.exists("probed"):
            time.sleep(0.01)
        dist.init_process_group("gloo")
        dist.barrier()
    """
    pair.run(program(body), master_port=1, max_restarts=pair.ready().port)
    assert "c10d" not in pair.stderr


def test_a_compiled_optimizer_step_is_left_whole(single):
    body = """
        step()
        graphs = []
        compiled = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in range(4):
            compiled()
        from torchrelay.protocol.shared_progress import SharedProgress
        print(len(graphs), SharedProgress.of_this_rank().read().optimizer_steps)
    """
    assert single.run(program(body), lines=1) == ["1 5"]


def test_stacks_show_who_is_missing_from_a_collective_and_harm_no_one(pair):
    body = """
        dist.init_process_group("gloo")
        print("grouped")
        while rank == 1 and not os.path.exists("release"):
            step()
        dist.all_reduce(torch.ones(1))
        dist.barrier()
    """
    write(pair.folder, program(body))
    pair.start()
    pair.lines(2)
    pair.wait(lambda: pair.stacks()[0].frames[0].endswith("in all_reduce"))
    for _ in range(3):
        assert not any("all_reduce" in frame or ".zip" in frame for frame in pair.stacks()[1].frames[-2:])
    write(pair.folder, {"release": ""})
    assert [ending.exit_code for ending in pair.over().endings] == [0, 0]


ASYNC_WAIT = """
    import datetime, threading
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=777))
    alone, both = dist.new_group([0]), dist.new_group([0, 1])
    value = torch.ones(1)
    dist.all_reduce(value)
    dist.barrier(both)
    for _ in range(3):
        dist.send(value, 0) if rank else dist.recv(value, 1)
    for _ in range(1 + rank):
        step()
    work = dist.all_reduce(value, async_op=True) if rank == 0 else None
    print(threading.active_count())
    work.wait() if work else time.sleep(600)
"""


@pytest.mark.parametrize(
    "warm_start", [True, pytest.param(False, marks=pytest.mark.soak)], ids=["warm", "cold"]
)
def test_a_rank_is_blamed_by_its_collectives_though_its_peer_waits_outside_torch(pod, tmp_path, warm_start):
    options = {"nproc_per_node": "2", "warm_start": warm_start, "env": {"TORCHRELAY_OUTPUT": str(tmp_path)}}
    agent = pod([TORCH_PYTHON, "train.py"], program(ASYNC_WAIT), **options)
    agent.start()
    assert agent.lines(2) == ["1", "1"]
    assert not any("collectives.py" in each.text for each in agent.stacks())
    assert not list(tmp_path.iterdir())

    agent.amend(dump_stacks=True, warning="mind the timeout")
    report = agent.until(lambda report: report.stacks)
    waiting, late = report.stacks
    assert "train.py" in waiting.frames[0]
    assert (waiting.collectives, waiting.in_flight) == ({"0": 2, "1": 0, "2": 1}, True)
    assert (late.collectives, late.in_flight) == ({"0": 1, "2": 1}, False)
    assert find_culprit(report.stacks) == late
    assert [each.optimizer_steps for each in report.progress.ranks] == [1, 2]
    assert report.progress.collective_timeout == 777
    command = [Path(TORCH_PYTHON).with_name("torchfrtrace"), tmp_path / "flight-recorder/attempt-1"]
    assert "missing ranks: {1}" in subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    agent.wait(lambda: "torchfrtrace" in agent.stderr and "mind the timeout" in agent.stderr)


@pytest.mark.parametrize(
    ("failure", "error", "place"),
    [
        ("raise ValueError('bad lr')", "ValueError: bad lr (in torchrun's rank 1)", "t.py:3"),
        ("os.kill(os.getpid(), 9)", "torchrun's rank 1 was killed by SIGKILL", ""),
    ],
)
def test_behind_a_wrappers_own_torchrun_the_root_failure_is_reported(pod, failure, error, place):
    text = f"import os, time\nif os.environ['RANK'] == '0': time.sleep(600)\n{failure}"
    line = f"echo go && {TORCH_PYTHON} -m torch.distributed.run --nproc-per-node 2 t.py"
    ending = pod(["sh", "-c", line], {"t.py": text}).fail()
    assert (ending.rank, ending.error, Path(ending.place).name) == (0, error, place)
    assert ending.error_type == ("builtins.ValueError" if place else "")
    assert not place or failure in ending.traceback
