from pathlib import Path

import pytest

from tests.lab import BASE_IMAGE
from tests.support.backends import api_path


class Project:
    """A working directory, which a cluster's pods cannot see, and a claim `results` that they can."""

    def __init__(self, backend, folder):
        self.backend = backend
        self.folder = folder
        self.is_local = not hasattr(backend, "lab")
        self.volume = backend.folder / "volume"

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text(text)

    def run(self, *flags, name="train", **options):
        return self.backend.cli(
            "run", f"--name={name}", f"--image={BASE_IMAGE}", *flags, "train.py", **options
        )

    def output(self, name="train"):
        """As the test sees it."""
        return Path(self.backend.job(name).output) if self.is_local else self.volume / name

    def claim_the_volume(self):
        lab, namespace = self.backend.lab, self.backend.namespace
        self.volume.mkdir()
        storage = {"accessModes": ["ReadWriteMany"], "storageClassName": namespace}
        volume = storage | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(self.volume)}}
        volume["claimRef"] = {"namespace": namespace, "name": "results"}
        claim = storage | {"resources": {"requests": {"storage": "1Gi"}}, "volumeName": namespace}
        lab.request("POST", api_path("persistentvolumes"), {"metadata": {"name": namespace}, "spec": volume})
        lab.request(
            "POST",
            api_path("persistentvolumeclaims", namespace),
            {"metadata": {"name": "results"}, "spec": claim},
        )


@pytest.fixture
def project_in(tmp_path, monkeypatch):
    def make(backend):
        (tmp_path / "project").mkdir()
        monkeypatch.chdir(tmp_path / "project")
        project = Project(backend, tmp_path / "project")
        if not project.is_local:
            project.claim_the_volume()
        return project

    return make
