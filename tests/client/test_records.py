"""A record is in a place that others may write to, so whatever it holds must harm no reader."""

import json
import os
import random
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from tests.support import manifests
from tests.support.backends import refusal
from tests.support.supervised import supervised
from torchrelay.client.diagnosis import diagnose
from torchrelay.client.records.deleted import _with_recorded_status
from torchrelay.dialects.output import record_location
from torchrelay.dialects.registry import normalise, outline, to_job
from torchrelay.explain.history_view import history_of
from torchrelay.ui.history_page import render


@pytest.fixture
def record(local):
    """The record of a deleted job that printed a line and failed."""
    Path("train.py").write_text("print('mine')\nraise ValueError")
    local.cli("run", "--name=train", "--no-warm-start", "--retry=1", "train.py", code=1)
    local.cli("delete", "train")
    [found] = Path(os.environ["TORCHRELAY_HOME"]).glob("records/default/train/*")
    return found


def test_links_special_files_and_terminal_commands_in_a_record_do_nothing(local, record, tmp_path):
    outside, line = tmp_path / "outside", b"1700000000.000000 1 0 "
    outside.mkdir()
    (outside / "log-000000").write_bytes(line + b"private\n")
    (record / "train-worker-1_00000001").symlink_to(outside)
    (pod := record / "train-worker-2_00000002").mkdir()
    (pod / "log-000000").symlink_to(outside / "log-000000")
    os.mkfifo(pod / "log-000001")
    (pod / "log-000002").mkdir()
    with (pod / "log-000003").open("wb") as huge:
        huge.truncate(1 << 40)
    garbage = [
        b"nan 1 0 a",
        b"1e300 1 0 a",
        b"1.000000 1 %s a" % (b"9" * 5000),
        random.Random(0).randbytes(9999),
    ]
    (pod / "log-000004").write_bytes(b"\n".join([*garbage, line + b"\x1b]52;c;evil\x07\x1b[31mred\n"]))
    (record / "a\nb 9\n_00000003").mkdir()
    (record / "a\nb 9\n_00000003/log-000000").write_bytes(line + b"private\n")

    done = local.cli("logs", "train", "--all")
    assert "mine" in done.stdout
    assert "private" not in done.stdout
    assert "^[]52;c;evil\x07\x1b[31mred" in done.stdout
    assert "lacks part of train-worker-2's log" in done.stderr
    local.cli("prune", "--since=0s", "--records")
    assert not record.exists()
    assert (outside / "log-000000").exists()
    assert "not found" in refusal("logs", "train")


def leaves(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    yield from (each for key, item in items for each in leaves(item, (*path, key)))
    yield path


def test_a_hostile_status_is_left_out_or_shown_safely(local, record):
    hostile = [10**18, -1, 1e300, "\x1b]0;<script>", "0001-01-01T00:00:00", None, [], {}, "0-99999," * 9999]
    with local.client as client:
        [job] = client.list_deleted()
        bare = replace(job, supervision=None)
        (file := record / "train-worker-0_00000000/job.json").parent.mkdir()
        chance, paths = random.Random(0), [each for each in leaves(job.manifest["status"]) if each]
        for path in [(), *chance.sample(paths, 60)]:
            stored = inner = json.loads(msgspec.json.encode(job.manifest["status"]))
            stored["supervision"]["savedPlace"] = "http://127.0.0.1:9/elsewhere/checkpoint-1"
            for key in path[:-1]:
                inner = inner[key]
            for key in path[-1:]:
                inner[key] = chance.choice(hostile)
            file.write_text(json.dumps({"format": 1, "status": stored}))
            found = _with_recorded_status(client.backend, bare, print)
            assert found.supervision or path
            assert not (found.supervision and found.supervision.saved_place)
            assert diagnose(client.backend, found).summary.isprintable()
            assert "\x1b]0;<script>" not in render(history_of(outline(found.manifest), found.created_at))


@pytest.mark.parametrize(
    ("output", "location"),
    [
        pytest.param("/results/train", "/results", id="beside the output"),
        pytest.param("/results/", "/results", id="inside one that is a whole volume"),
        pytest.param("file:///results/a/b", "/results/a", id="a file URL"),
        pytest.param("s3://bucket/runs/train", "s3://bucket/runs", id="a URL"),
        pytest.param("s3://bucket", "s3://bucket", id="a whole bucket"),
        pytest.param("/tmp/train", None, id="on no volume"),
        pytest.param("", None, id="no output"),
    ],
)
def test_where_a_record_lies(output, location):
    role = manifests.role(
        ["true"],
        pod={"volumes": [{"name": "results", "persistentVolumeClaim": {"claimName": "results"}}]},
        volumeMounts=[{"name": "results", "mountPath": "/results"}],
        env=[{"name": "TORCHRELAY_OUTPUT", "value": output}],
    )
    manifest = normalise(manifests.job(worker=role, annotations=supervised()))
    manifest["metadata"]["uid"] = "uid"
    assert record_location(to_job(manifest)) == (
        f"{location}/.torchrelay-record-train/uid" if location else ""
    )


@pytest.mark.parametrize("content", ["", "[]", "{}"])
def test_a_damaged_local_record_is_named_and_can_be_pruned(local, record, content):
    (record.parent / ".DS_Store").touch()
    (record / "job.json").write_text(content)
    assert "job.json is damaged" in refusal("logs", "train")
    assert "BROKEN" in local.cli("list", "--deleted").stdout
    local.cli("prune", "--since=0s", "--records")
    assert not record.exists()
