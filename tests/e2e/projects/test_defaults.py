"""`[tool.torchrelay]`."""

import pytest
import yaml

from tests.support.manifests import env_of
from torchrelay.cli import main


@pytest.fixture
def run(local, capsys, monkeypatch):
    """From a directory below the project's. Gives the job, or the error."""

    def run(table, *flags):
        (local.folder / "pyproject.toml").write_text(f"[tool.torchrelay]\n{table}")
        code = main(["run", "--loglevel=error", "--dry-run", *flags, "train.py"])
        printed = capsys.readouterr()
        return printed.err if code else yaml.safe_load(printed.out)

    (local.folder / "inner").mkdir()
    (local.folder / "inner/train.py").touch()
    monkeypatch.chdir(local.folder / "inner")
    return run


def test_defaults_fill_in_what_flags_leave_open(run, local):
    (local.folder / "needs.txt").touch()
    table = """
        name = "a"
        workers = "2:4"
        retry = 0
        namespace = "team"
        hostIPC = true
        hostPID = true
        save_grace = "5s"
        preload = ["json"]
        requirements = "needs.txt"
        output = "runs"
        env = {A = 1, B = "x=y"}
        selector = ["zone=a", "disk=ssd"]
    """
    job = run(table, "--name=b", "-e", "A=2", "--selector=zone=b", "--hostPID=false", "--no-warm-start")
    pod = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]
    assert (job["metadata"]["name"], job["metadata"]["namespace"]) == ("b", "team")
    assert job["metadata"]["annotations"]["torchrelay/save-grace"] == "5s"
    assert (job["spec"]["elasticPolicy"]["minReplicas"], job["spec"]["runPolicy"]["backoffLimit"]) == (2, 0)
    assert (pod["nodeSelector"], pod["hostIPC"], "hostPID" in pod) == (
        {"zone": "b", "disk": "ssd"},
        True,
        False,
    )
    assert env_of(pod["containers"][0]) == {
        "A": "2",
        "B": "x=y",
        "TORCHRELAY_OUTPUT": f"{local.folder}/runs/b",
        "TORCHRELAY_REQUIREMENTS": f"{local.folder}/needs.txt",
    }


def test_a_number_stays_as_written_and_a_flag_takes_over_a_mount_point(run):
    table = 'env = {VERSION = 3.10, LR = 3e-4}\ndata = ["corpus:/data", "models:/models"]'
    pod = run(table, "--data=sample:/data/")["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]["spec"]
    assert env_of(pod["containers"][0]) == {"VERSION": "3.10", "LR": "3e-4"}
    claims = [each["persistentVolumeClaim"] for each in pod["volumes"] if "persistentVolumeClaim" in each]
    assert [each["claimName"] for each in claims] == ["models", "sample"]


def test_a_job_is_printed_as_utf8_in_any_locale(run, local, monkeypatch):
    (local.folder / "pyproject.toml").write_text('[tool.torchrelay]\nenv.WHO = "Zoë"', encoding="utf-8")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "value: Zoë" in local.cli("run", "--dry-run", "train.py").stdout


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ("wokers = 2", "tool.torchrelay.wokers: is unknown; did you mean 'workers'?"),
        ('gpus = "two"', "tool.torchrelay.gpus: 'two' is not a whole number"),
        ("gpus = [1]", "tool.torchrelay.gpus: cannot be a list"),
        ('rdma = "yes"', "tool.torchrelay.rdma: is a switch"),
        ('memory = "lots"', "tool.torchrelay.memory: "),
        ('requirements = "gone.txt"', "tool.torchrelay.requirements: "),
        ('shell = "bash"', "tool.torchrelay.shell: is for 'submit'"),
        ('namespace = "A"', "tool.torchrelay.namespace: "),
        ("gpus = ", "is not valid TOML"),
    ],
)
def test_a_bad_default_names_the_file_and_the_key(run, local, table, error):
    [line] = run(table).splitlines()
    assert f"{local.folder}/pyproject.toml: {error}" in line
