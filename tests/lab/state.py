"""The folder that holds all of a cluster's state, so that any process can take charge of it."""

import hashlib
import json
import secrets
from dataclasses import dataclass
from pathlib import Path

from .network import API_SERVER
from .processes import LabError, run

PRINT_PREFIXES = "import sys; print(sys.prefix); print(sys.base_prefix)"


@dataclass(frozen=True)
class State:
    folder: Path

    def __truediv__(self, name):
        return self.folder / name

    def create(self, *, python, mounts):
        """Claim the folder. It must be empty or new, because taking the cluster down deletes it."""
        prefix, base_prefix = run(python, "-c", PRINT_PREFIXES).splitlines()
        # Sorted, so that no folder is mounted over one inside it.
        shared = sorted({"/usr", prefix, base_prefix, *(str(Path(mount).absolute()) for mount in mounts)})
        if missing := [mount for mount in shared if not Path(mount).exists()]:
            raise LabError(f"cannot mount what does not exist: {', '.join(missing)}")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(self.folder.iterdir()):
            raise LabError(f"{self.folder} is not empty and holds no cluster; choose another folder")
        settings = {"python_prefix": prefix, "mounts": shared, "token": secrets.token_hex(16)}
        (self / "lab-settings.json").write_text(json.dumps(settings))
        self.registry.mkdir()
        (self / "logs").mkdir()

    def exists(self):
        return (self / "lab-settings.json").exists()

    @property
    def settings(self):
        return json.loads((self / "lab-settings.json").read_text())

    @property
    def kubeconfig(self):
        return self / "kubeconfig"

    def write_kubeconfig(self, file, name, credentials):
        cluster = {"server": API_SERVER, "certificate-authority": str(self.server_ca)}
        context = {"cluster": "lab", "user": name, "namespace": "default"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": name, "user": credentials}],
            "contexts": [{"name": "lab", "context": context}],
        }
        file.write_text(json.dumps(config))

    @property
    def server_ca(self):
        return self / "certs/apiserver.crt"

    @property
    def registry(self):
        return self / "registry"

    def cgroup_name(self, node):
        return f"lab-{hashlib.sha256(bytes(self.folder)).hexdigest()[:8]}-{node}"

    def cgroup_ledger(self, node):
        return self / f"{node}.cgroups"

    def spare_claim(self, node):
        return self / f"{node}.spare"

    def log(self, name):
        return self / f"logs/{name}.log"

    def log_tails(self, lines=5):
        return "\n".join(
            f"{log.name}: {line}"
            for log in sorted(self.folder.glob("logs/*.log"))
            for line in log.read_text(errors="replace").splitlines()[-lines:]
        )
