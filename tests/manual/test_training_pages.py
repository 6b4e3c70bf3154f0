"""The README and the pages for people who train, followed from top to bottom."""

import re
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.e2e.projects.conftest import project_in  # noqa: F401
from tests.lab import BASE_IMAGE
from tests.support import CHECKOUT, until


def steps_and_ranks(log):
    return [tuple(map(int, each)) for each in re.findall(r"step (\d+)  loss \S+  ranks (\d+)", log)]


@pytest.mark.slow
def test_a_first_job_on_a_laptop(blocks, local):
    blocks.write("train.py")
    blocks.step("export")
    assert blocks.step("torchrelay run") == "first\n"
    follower = blocks.start("torchrelay logs")
    until(lambda: steps_and_ranks(follower.output), "the first epoch", 200)
    follower.interrupt()
    follower.wait(code=None)

    blocks.step("torchrelay scale")
    until(lambda: "ranks 1" in local.cli("logs", "first").stdout, "an epoch on one rank")
    log = blocks.step("torchrelay logs")
    blocks.shows(log)
    steps = [step for step, _ in steps_and_ranks(log)]
    assert steps == list(range(10, steps[-1] + 1, 10)), "no epoch is lost or comes twice"

    output = Path(local.job("first").output)
    blocks.shows(blocks.run())
    assert local.client.list() == []
    assert list(output.glob("checkpoint-*"))


@pytest.mark.soak
def test_a_first_job_on_a_cluster(blocks, cluster, project_in):  # noqa: F811
    import torch

    project_in(cluster)
    blocks.fill(IMAGE=BASE_IMAGE)
    blocks.write("train.py")
    assert steps_and_ranks(blocks.run()) == [(step, 2) for step in range(10, 51, 10)]
    assert torch.load("model.pt")["weight"].flatten().tolist() == pytest.approx([1] * 8, abs=0.1)
    assert cluster.client.list() == []


def test_the_readmes_three_ways_to_submit(blocks, idle_cluster):
    """The test cluster has no GPU, so this ends at the stored jobs."""
    shutil.copytree(CHECKOUT / "examples", "examples")
    Path("train.py").touch()
    blocks.fill(IMAGE=BASE_IMAGE)
    blocks.run()
    jobs = {job.name: job for job in idle_cluster.client.list()}
    assert {name: job.requested_gpus for name, job in jobs.items()} == {"tune": 32, "digits": 0, "mnist": 2}
    assert idle_cluster.job("tune").output == "/results/tune"


@pytest.mark.soak
def test_the_manuals_project_on_a_cluster(blocks, cluster, project_in):  # noqa: F811
    project = project_in(cluster)
    with zipfile.ZipFile("extra-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("extra.py", "WORD = 'installed'")
        wheel.writestr("extra-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: extra\nVersion: 1\n")
        wheel.writestr("extra-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("extra-1.dist-info/RECORD", "")
    prelude = "import os, time, extra\nos.chdir(os.environ['TORCHRELAY_OUTPUT'])\n"
    old = "open('saved', 'w').write(os.environ['HF_TOKEN'])\ntime.sleep(600)"
    new = "open('model.pt', 'w').write(open('saved').read() + ' ' + extra.WORD)"
    project.write({"requirements.txt": "--no-index\n./extra-1-py3-none-any.whl", "train.py": prelude + old})
    (Path.home() / "token.txt").write_text("made-up")
    blocks.fill(IMAGE=BASE_IMAGE)
    blocks.write("pyproject.toml")

    blocks.step("kubectl create secret")
    blocks.step("torchrelay run")
    saved = project.output("tune") / "saved"
    until(lambda: saved.exists() and saved.read_text(), "the old code to run", 200)
    project.write({"train.py": prelude + new})
    blocks.run()
    assert Path("model.pt").read_text() == "made-up installed"


def test_the_manuals_sweep(blocks, local):
    Path("train.py").write_text(
        "import os, sys; open(os.environ['TORCHRELAY_OUTPUT'] + '/lr', 'x').write(sys.argv[2])"
    )
    blocks.run()
    names = local.lines("names")
    assert [Path("results", name, "lr").read_text() for name in names] == ["0.1", "0.01", "0.001"]
    assert local.client.list() == []


def test_the_manuals_supervised_job(blocks, local):
    def until_sizes(*sizes):
        until(lambda: local.lines("sizes") == list(sizes), f"attempts of the sizes {sizes}")

    Path("train.py").write_text(
        "import os, time\n"
        "if os.environ['RANK'] == '0':\n"
        "    print(os.environ['WORLD_SIZE'], file=open('sizes', 'a'), flush=True)\n"
        "time.sleep(600)\n"
    )
    blocks.step("torchrelay run")
    until_sizes("4")
    assert re.search(r'rank 0 in .*train\.py", line 4', blocks.step("torchrelay stacks"), re.DOTALL)
    blocks.step("torchrelay scale")
    until_sizes("4", "3")
    blocks.step("torchrelay suspend")
    local.until_pods({})
    blocks.step("torchrelay resume")
    until_sizes("4", "3", "3")
    assert local.job().supervision.retries_used == 0


def test_the_manual_quotes_the_examples(blocks):
    blocks.excerpt_of(CHECKOUT / "examples/hf_finetune.py")
    blocks.excerpt_of(CHECKOUT / "examples/lightning_digits.py")


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_the_readmes_drill(blocks, local):
    shutil.copytree(CHECKOUT / "examples", "examples")
    resumed_from = re.findall(r"^(\w+) .* resumed +\d", blocks.run(), re.MULTILINE)
    assert set(resumed_from) == {"kill", "hang", "evict", "resize"}
