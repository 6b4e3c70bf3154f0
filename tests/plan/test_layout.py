"""Which paths in a local pod's command are mapped."""

import pytest

from torchrelay import PyTorchJobBuilder
from torchrelay.dialects.registry import to_job
from torchrelay.model.job import is_within
from torchrelay.plan.local import PodLayout, lay_out

LAYOUT = PodLayout(
    "/pod", code="/pod/code", moved={"/root/code": "/pod/code", "/etc/app/a.json": "/c/a.json"}
)


@pytest.mark.parametrize(
    ("text", "mapped"),
    [
        ("python /root/code/x.py --in=/root/code", "python /pod/code/x.py --in=/pod/code"),
        ("a:/root/code:'/root/code/'", "a:/pod/code:'/pod/code/'"),
        ("cat ${X:-/etc/app/a.json} -c/etc/app/a.json", "cat ${X:-/c/a.json} -c/c/a.json"),
    ],
)
def test_a_whole_path_is_mapped(text, mapped):
    assert LAYOUT.relocate(text, "pytorch") == mapped


@pytest.mark.parametrize(
    "text",
    [
        "/root/code2",
        "/root/code.py",
        "/mnt/root/code",
        "./root/code",
        "http://h/root/code",
        "/etc/app/b",
        "/etc/app/a.json5",
    ],
)
def test_a_part_of_another_path_is_not(text):
    assert LAYOUT.relocate(text, "pytorch") == text


def test_a_sync_source_stays_as_it_is():
    assert [LAYOUT.relocate(text, "init-code") for text in ("/code", "h:/root/code")] == [
        "/pod/code",
        "h:/root/code",
    ]


class Disk:
    def __init__(self, *folders):
        self.exists = self.can_write = lambda path: any(is_within(path, folder) for folder in folders)


def layout_of(builder, disk):
    built = builder.name("a").image("i").command("x").build()
    job = to_job(built.manifest())
    return lay_out(job, job.chief, built.files, root="/job", cwd="/here", disk=disk)


@pytest.mark.parametrize(
    ("logdir", "expected"),
    [
        ("/home/runs", "/home/runs"),
        ("/training_logs", "/job/logs"),
        ("runs", "/job/a-master-0/runs"),
        ("/home/code/r/runs", "/job/a-master-0/code/r/runs"),
        ("s3://b/runs", "s3://b/runs"),
    ],
)
def test_tensorboard_reads_where_the_trainer_writes(logdir, expected):
    builder = (
        PyTorchJobBuilder()
        .working_dir("/home")
        .sync_mode("git")
        .sync_source("/r")
        .enable_tensorboard()
        .log_dir(logdir)
    )
    layout = layout_of(builder, Disk("/home"))
    assert layout.logdir == expected
    assert layout.relocate(logdir, "pytorch") == (logdir if logdir == "runs" else expected)


def test_a_config_directory_moves_whole_unless_this_machine_has_it():
    builder = PyTorchJobBuilder().config_files({__file__: "/app/c.yaml"})
    assert layout_of(builder, Disk()).relocate("/app/*.yaml", "pytorch").startswith("/job/a-")
    assert layout_of(builder, Disk("/app")).relocate("/app/train.py", "pytorch") == "/app/train.py"
