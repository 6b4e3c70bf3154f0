"""The builder, and the flags that go through it."""

import re

import pytest

from tests.support import upstream_file
from tests.support.manifests import env_of
from torchrelay import InvalidArguments, PyTorchJobBuilder, TorchrelayError
from torchrelay.cli.commands.job_flags import FLAGS
from torchrelay.cli.commands.submit import build
from torchrelay.cli.parser import parse
from torchrelay.jobspec.arena import parse_toleration

BASE = ["--name=a", "--image=i"]
GIT, RSYNC = ["--sync-mode=git", "--sync-source=https://h/r.git"], ["--sync-mode=rsync", "--sync-source=h::m"]


def built(*arguments):
    return build(parse(["submit", "pytorch", *arguments]))


def manifest(*flags):
    return built(*BASE, *flags, "train").manifest()


def pod(*flags):
    return manifest(*flags)["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]


def builder():
    return PyTorchJobBuilder().name("a").image("i").command("train")


SAMPLES = {
    "--name": (["--name=b"], lambda b: b.name("b")),
    "--image": (["--image=j"], lambda b: b.image("j")),
    "--image-pull-policy": (["--image-pull-policy=Never"], lambda b: b.image_pull_policy("Never")),
    "--image-pull-secret": (
        ["--image-pull-secret=s", "--image-pull-secret=t"],
        lambda b: b.image_pull_secrets(["s", "t"]),
    ),
    "--shell": (["--shell=bash"], lambda b: b.shell("bash")),
    "--working-dir": (["--workingDir=/w"], lambda b: b.working_dir("/w")),
    "-e": (["-e", "A=1,2", "--env=B==x"], lambda b: b.envs({"A": "1,2", "B": "=x"})),
    "-a": (["-a=k=v w"], lambda b: b.annotations({"k": "v w"})),
    "-l": (["-l", "k=v"], lambda b: b.labels({"k": "v"})),
    "--workers": (["--workers=3"], lambda b: b.worker_count(3)),
    "--nproc-per-node": (["--nproc-per-node=2"], lambda b: b.nproc_per_node(2)),
    "--gpus": (["--gpus", "2"], lambda b: b.gpu_count(2)),
    "--cpu": (["--cpu=500m"], lambda b: b.cpu("500m")),
    "--memory": (["--memory=1Gi"], lambda b: b.memory("1Gi")),
    "--share-memory": (["--share-memory=1Gi"], lambda b: b.share_memory("1Gi")),
    "--device": (["--device=amd.com/gpu=1"], lambda b: b.devices({"amd.com/gpu": "1"})),
    "--rdma": (["--rdma=true"], lambda b: b.enable_rdma()),
    "--sync-mode": (
        ["--syncMode=rsync", "--syncSource=h::m"],
        lambda b: b.sync_mode("rsync").sync_source("h::m"),
    ),
    "--sync-source": (GIT, lambda b: b.sync_mode("git").sync_source("https://h/r.git")),
    "--sync-image": (
        [*RSYNC, "--syncImage=s"],
        lambda b: b.sync_mode("rsync").sync_source("h::m").sync_image("s"),
    ),
    "-d": (["-d", "c:/d"], lambda b: b.datas({"c": "/d"})),
    "--data-dir": (["--dataDir=/h", "--data-dir=/i:/j"], lambda b: b.data_dirs({"/h": "", "/i": "/j"})),
    "--config-file": ([f"--config-file={__file__}:/c/f"], lambda b: b.config_files({__file__: "/c/f"})),
    "--output": (["--output=c:/o"], lambda b: b.output("c:/o")),
    "--fresh": (["--fresh"], lambda b: b.fresh()),
    "--resume-from": (["--resume-from=100"], lambda b: b.resume_from(100)),
    "--keep-every": (["--keep-every=100"], lambda b: b.keep_every(100)),
    "--requirements": (
        ["--supervise", f"--requirements={__file__}"],
        lambda b: b.supervise().requirements(__file__),
    ),
    "--env-from-secret": (
        ["--env-from-secret=s", "--env-from-secret=t:KEY"],
        lambda b: b.env_from_secrets(["s", "t:KEY"]),
    ),
    "--secret": (["--secret=s:/s"], lambda b: b.secrets({"s": "/s"})),
    "--service-account": (["--service-account=a"], lambda b: b.service_account("a")),
    "--selector": (["--selector=k=v"], lambda b: b.node_selectors({"k": "v"})),
    "--toleration": (["--toleration=all"], lambda b: b.tolerations(["all"])),
    "-p": (["-p", "high"], lambda b: b.priority("high")),
    "--scheduler": (["--scheduler=s"], lambda b: b.scheduler("s")),
    "--gang": (["--gang"], lambda b: b.enable_gang()),
    "--queue": (["--queue"], lambda b: b.enable_queue()),
    "--hostNetwork": (["--hostNetwork", "true"], lambda b: b.enable_host_network()),
    "--hostIPC": (["--hostIPC"], lambda b: b.enable_host_ipc()),
    "--hostPID": (["--hostPID"], lambda b: b.enable_host_pid()),
    "--retry": (["--retry=2"], lambda b: b.retry(2)),
    "--clean-task-policy": (["--clean-task-policy=None"], lambda b: b.clean_pod_policy("None")),
    "--running-timeout": (["--running-timeout=2h22m"], lambda b: b.active_deadline_seconds(8520)),
    "--ttl-after-finished": (["--ttl-after-finished=500ms"], lambda b: b.ttl_seconds_after_finished(1)),
    "--supervise": (["--supervise"], lambda b: b.supervise()),
    "--lost-after": (["--supervise", "--lost-after=5s"], lambda b: b.supervise().lost_after("5s")),
    "--hang-after": (["--supervise", "--hang-after=1.5s"], lambda b: b.supervise().hang_after(1.5)),
    "--save-grace": (["--supervise", "--save-grace=0s"], lambda b: b.supervise().save_grace(0)),
    "--start-deadline": (
        ["--supervise", "--start-deadline=1h"],
        lambda b: b.supervise().start_deadline("1h"),
    ),
    "--spares": (["--supervise", "--spares=1"], lambda b: b.supervise().spares(1)),
    "--hold": (["--supervise", "--hold=10m"], lambda b: b.supervise().hold(600)),
    "--preload": (["--supervise", "--preload=a.b"], lambda b: b.supervise().preload("a.b")),
    "--no-warm-start": (["--supervise", "--no-warm-start"], lambda b: b.supervise().no_warm_start()),
    "--tensorboard": (["--tensorboard"], lambda b: b.enable_tensorboard()),
    "--tensorboard-image": (
        ["--tensorboard", "--tensorboardImage=t"],
        lambda b: b.enable_tensorboard().tensorboard_image("t"),
    ),
    "--logdir": (["--tensorboard", "--logdir=/l"], lambda b: b.enable_tensorboard().log_dir("/l")),
}


@pytest.mark.parametrize("name", [flag.names[0] for flag in FLAGS])
def test_each_flag_changes_the_job_just_as_its_setter_does(name, monkeypatch):
    monkeypatch.setattr("os.urandom", bytes)
    flags, set_it = SAMPLES[name]
    assert manifest(*flags) == set_it(builder()).build().manifest()
    needs_others = name == "--sync-image" or flags[0] in ("--tensorboard", "--supervise")
    others = flags[:-1] if needs_others else []
    assert manifest(*flags) != manifest(*others)


def test_the_builder_has_every_method_of_arenas_document():
    text = upstream_file("sources/arena-builder.txt").read_text()
    names = re.findall(r"^(\w+)\(.*\) \S+.*\t", text, re.MULTILINE)
    assert len(names) == 26
    for name in names:
        assert callable(
            getattr(PyTorchJobBuilder, re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=GPU)(?=C)", "_", name).lower())
        )


def test_empty_values_change_nothing_and_the_first_command_counts():
    plain = builder().build().manifest()
    assert (
        builder().name("").worker_count(0).envs({}).tolerations([]).command("other").build().manifest()
        == plain
    )


def test_a_built_job_is_not_changed_by_its_builder():
    source = builder().envs({"A": "1"})
    job = source.build()
    source.envs({"B": "2"})
    assert (job.name, job.type, job.args.env) == ("a", "pytorchjob", [("A", "1")])


def test_build_reports_all_that_is_wrong_at_once():
    wrong = (
        PyTorchJobBuilder()
        .name("A_b")
        .gpu_count(-1)
        .memory("4GB")
        .tolerations(["a=b:Never"])
        .config_files({"/missing": "/c/f"})
    )
    with pytest.raises(InvalidArguments) as caught:
        wrong.sync_mode("hdfs").datas({"claim": "data"}).build()
    flags = [
        "--config-file",
        "--image",
        "COMMAND",
        "--name",
        "--gpus",
        "--memory",
        "--toleration",
        "--data",
        "--sync-mode",
    ]
    assert [problem.field for problem in caught.value.problems] == flags
    assert "\n" not in str(caught.value)


def test_values_of_the_wrong_type_are_reported_too():
    with pytest.raises(InvalidArguments) as caught:
        builder().name("B").gpu_count("1").envs({"A": 1}).labels(["a=b"]).cpu(4).build()
    assert {problem.field for problem in caught.value.problems} == {
        "--name",
        "--gpus",
        "--env",
        "--label",
        "--cpu",
    }


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--name=" + "a" * 50], "use at most 49"),
        (["--name="], "is missing"),
        (["--workers=0"], "must be 1 or more"),
        (["--workers=two"], "not a whole number"),
        (["--env=NAME"], "KEY=VALUE"),
        (["--env=É=1"], "cannot name a variable"),
        (["--selector=gpu_node"], "KEY=VALUE"),
        (["--selector=a=1", "--selector=a=2"], "a node has one"),
        (["--label=a=b c"], "cannot be a label's value"),
        (["--annotation=a b=c"], "cannot be a key"),
        (["--device=nvidia.com/gpu=1"], "use --gpus"),
        (["--cpu=-1"], "is negative"),
        (["--device=amd.com/gpu=0.5"], "not a whole amount"),
        (["--device=gpu=1"], "like amd.com/gpu"),
        (["--data=claim"], "not an absolute path"),
        (["--data=Claim:/d"], "cannot be an object's name"),
        (["--data=c:/a", "--data=c:/b"], "mount it once"),
        (["--data=c:/a", "--data-dir=/h:/a/"], "also the mount point of --data"),
        (["--data-dir=h"], "not an absolute path"),
        (["--data-dir=/h:"], "SOURCE:/PATH"),
        ([f"--config-file={__file__}:/f"], "over '/'"),
        ([f"--config-file={__file__}:/c/f", f"--config-file={__file__}:/c//f"], "give each its own path"),
        (["--config-file=/dev/zero:/c/f"], "exceed a ConfigMap's 1 MiB"),
        (["--config-file=/:/c/f"], "Is a directory"),
        (["--working-dir=app"], "not an absolute path"),
        (["--image-pull-policy=always"], "did you mean 'Always'?"),
        (["--clean-task-policy=Some"], "use one of None, Running, All"),
        (["--running-timeout=10"], "write one like 30s"),
        (["--nproc-per-node=all"], "auto, cpu or gpu"),
        (["--nproc-per-node=2", "--env=PET_NPROC_PER_NODE=3"], "keep one"),
        (["--hostNetwork", "-a", "k8s.aliyun.com/eni=true"], "does nothing"),
        (["--logdir=/l"], "does nothing without --tensorboard"),
        (["--tensorboard=false", "--tensorboard-image=t"], "does nothing without --tensorboard"),
        (["--sync-source=x"], "does nothing without --sync-mode"),
        (["--sync-mode=git"], "give the address of the code"),
        (["--sync-mode=git", "--sync-source=--upload-pack=touch x"], "could be read as an option"),
        (["--sync-mode=git", "--sync-source=ssh://-oProxyCommand=x/r"], "could be read as an option"),
        (["--sync-mode=git", "--sync-source=ext::sh -c x"], "names a helper program"),
        (["--sync-mode=rsync", "--sync-source=-e sh"], "could be read as an option"),
        (["--sync-mode=rsync", "--sync-source=me@-oProxyCommand=x:p"], "could be read as an option"),
        (["--sync-mode=rsync", "--sync-source=a\nb"], "could be read as an option"),
        ([*GIT, "--env=GIT_SYNC_BRANCH=--orphan"], "must be a branch or tag"),
        ([*GIT, "--env=GIT_SYNC_DEST=.."], "must be a directory's name"),
        ([*GIT, "--env=GIT_SYNC_ROOT=/"], "is set by --sync-mode"),
        (["--workers=1:2"], "only 'run' takes"),
        (["--hang-after=1m"], "--hang-after: does nothing without --supervise"),
        (["--no-warm-start"], "--no-warm-start: does nothing without --supervise"),
        (["--supervise", "--lost-after=1s"], "--lost-after: is 1s; use from 2s"),
        (["--supervise", "--save-grace=10"], "--save-grace: '10' is not a duration"),
        (["--supervise", "--preload=a-b"], "--preload: 'a-b' is not a module's name"),
        (["--supervise", "--preload="], "is not a module's name"),
        (["--supervise", "--preload=a", "--no-warm-start"], "keep one"),
        (["--supervise", "-a", "torchrelay/supervise=false"], "drop the annotation"),
        (["--supervise", "--data=c:/torchrelay"], "--data: /torchrelay is in the way"),
        (["--gpu=1"], "did you mean '--gpus'?"),
        (["python", "--epochs", "3"], "quote the command"),
    ],
)
def test_nothing_malformed_is_dropped(flags, advice):
    with pytest.raises(TorchrelayError, match=re.escape(advice)):
        manifest(*flags)


@pytest.mark.parametrize(
    "arguments",
    [
        [*BASE, "python train.py --lr 1"],
        ["python train.py --lr 1", *BASE],
        ["python", BASE[0], "train.py --lr 1", BASE[1]],
        [*BASE, "--", "python", "train.py", "--lr", "1"],
        [*BASE, "--rdma", "false", "--", "python train.py --lr 1"],
        [*BASE, "python train.py --lr 1", "--rdma", "false"],
        [*BASE, "--rdma=1", "--rdma=false", "--helm-binary", "python", "train.py --lr 1"],
        [*BASE, "--rdma", "false", "python train.py --lr 1"],
    ],
)
def test_the_command_may_stand_anywhere_among_the_flags(arguments):
    assert built(*arguments).args == built(*BASE, "python train.py --lr 1").args


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "gpu=yes:NoSchedule,Equal",
            {"key": "gpu", "value": "yes", "effect": "NoSchedule", "operator": "Equal"},
        ),
        ("gpu=:NoSchedule,Exists", {"key": "gpu", "effect": "NoSchedule", "operator": "Exists"}),
        ("example.com/gpu", {"key": "example.com/gpu", "operator": "Exists"}),
        (
            "a:NoExecute:Exists:60",
            {"key": "a", "effect": "NoExecute", "operator": "Exists", "tolerationSeconds": 60},
        ),
    ],
)
def test_tolerations(text, expected):
    assert parse_toleration(text) == expected


@pytest.mark.parametrize(
    "text",
    ["", "a b", "a=b:Sometimes", "a=b:NoSchedule,Less", "a=b:NoSchedule,Exists", "a:NoSchedule:Exists:1"],
)
def test_tolerations_that_kubernetes_would_refuse(text):
    with pytest.raises(ValueError, match=";"):
        parse_toleration(text)


def test_true_after_a_switch_is_the_command_only_if_there_is_no_other():
    assert (
        built(*BASE, "--rdma", "true").args.command,
        built(*BASE, "--rdma", "true", "--", "x").args.command,
    ) == ("true", "x")


def test_supervision_options_are_annotations_of_the_job_alone():
    job = manifest("--supervise", "--hang-after=2m", "--preload=a", "--preload=b.c")
    assert {key: text for key, text in job["metadata"]["annotations"].items() if "torchrelay/" in key} == {
        "torchrelay/supervise": "true",
        "torchrelay/hang-after": "2m",
        "torchrelay/preload": "a,b.c",
    }
    assert "torchrelay/" not in str(job["spec"])


@pytest.mark.parametrize("switch", ["--supervise", "--annotation=torchrelay/supervise=true"])
def test_a_supervised_job_leaves_ranks_and_restarts_to_the_agent(switch):
    spec = manifest(switch, "--workers=2", "--retry=2", "--rdma", "--nproc-per-node=4")["spec"]
    assert spec["nprocPerNode"] == "4"
    for role in spec["pytorchReplicaSpecs"].values():
        assert role["restartPolicy"] == "Never"
        assert not {"MASTER_ADDR", "PET_NPROC_PER_NODE"} & set(
            env_of(role["template"]["spec"]["containers"][0])
        )


@pytest.mark.parametrize(
    ("flags", "limit"),
    [([], 0), (["--supervise"], None), (["--supervise", "--retry=0"], 0), (["--supervise", "--retry=5"], 5)],
)
def test_only_a_supervised_job_leaves_its_retry_limit_unset(flags, limit):
    assert manifest(*flags)["spec"]["runPolicy"].get("backoffLimit") == limit


def test_the_users_label_beats_an_added_one():
    label = "pod-group.scheduling.sigs.k8s.io/min-available"
    master = manifest("--gang", "--workers=3", f"--label={label}=1")["spec"]["pytorchReplicaSpecs"]["Master"]
    assert master["template"]["metadata"]["labels"][label] == "1"


def test_gpus_are_hidden_only_from_a_job_that_asks_for_none():
    def hidden(*flags):
        return env_of(pod(*flags)["containers"][0]).get("NVIDIA_VISIBLE_DEVICES")

    assert (
        hidden() == hidden("--device=amd.com/gpu=1") == hidden("--device=nvidia.com/mig-1g.10gb=0") == "void"
    )
    assert hidden("--device=nvidia.com/mig-1g.10gb=1") is hidden("--device=nvidia.com/gpu.shared=10") is None
    assert (
        hidden("--gpus=1")
        is hidden("--device=aliyun.com/gpu-mem=2")
        is hidden("-l", "aliyun.com/gpu-count=1")
        is None
    )
    assert hidden("-e", "NVIDIA_VISIBLE_DEVICES=all") == "all"


def test_a_git_sync_image_of_the_users_own_runs_its_entry_point():
    [sync] = pod(*GIT, "--sync-image=mirror/git-sync:v3")["initContainers"]
    assert "command" not in sync
    assert (env_of(sync)["GIT_SYNC_REPO"], env_of(sync)["GIT_SYNC_DEST"]) == ("https://h/r.git", "r")


def test_a_remote_shell_never_interprets_an_rsync_path():
    [sync] = pod("--sync-mode=rsync", "--sync-source=me@h:$(id)", "--sync-image=s")["initContainers"]
    assert sync["command"] == ["rsync", "-avP", "--protect-args", "--", "me@h:$$(id)", "/code"]


@pytest.mark.parametrize(
    ("flags", "on_node"),
    [
        ([], "/training_logs"),
        (["--logdir=runs"], "/root/runs"),
        (["--logdir=/data2", "--data=c:/data"], "/data2"),
        (["--logdir=/data/logs", "--data=c:/data"], None),
        (["--logdir=s3://bucket/logs"], None),
    ],
)
def test_logs_get_a_folder_on_the_node_unless_they_are_on_a_volume(flags, on_node):
    mounts = {
        each["name"]: each["mountPath"]
        for each in pod("--tensorboard", *flags)["containers"][0]["volumeMounts"]
    }
    assert mounts.get("training-logs-volume") == on_node
