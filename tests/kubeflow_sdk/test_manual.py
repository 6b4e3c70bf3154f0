"""The manual's manifest, through each client that its pages show."""

from pathlib import Path

from tests.lab import BASE_IMAGE
from tests.support.backends import LocalFixture

SCRIPT = "import os; print('rank {RANK} of {WORLD_SIZE}'.format_map(os.environ))"


def test_a_manifest_through_kubectl_and_both_clients(cluster, blocks, capsys):
    # The lab's images hold no script.
    blocks.fill({"train.py": f'-c, "{SCRIPT}"'}, IMAGE=BASE_IMAGE, research=cluster.namespace)
    blocks.write("job.yaml")

    assert blocks.run().endswith("rank 0 of 2\n")
    assert "rank 0 of 2" in blocks.python()["log"]
    assert not cluster.objects("pytorchjobs")

    try:
        blocks.python()
    finally:
        LocalFixture(Path.cwd()).clean_up()
    printed = capsys.readouterr().out
    assert "train-master-0 rank 0 of 2\n" in printed
    assert printed.endswith("Succeeded\n")
