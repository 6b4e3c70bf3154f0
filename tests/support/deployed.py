"""The operator as an administrator runs it: installed by `install`, as a Deployment."""

import contextlib
import os
import re
import signal

import pytest

from tests.lab import OPERATOR_IMAGE
from tests.support import until
from tests.support.backends import FORGET_DEVICE_FAULTS, api_path
from torchrelay.install.rbac import JOB_PERMISSIONS

NAME = "torchrelay-operator"


class DeployedOperator:
    """Stands in for OperatorProcess. In a namespace of its own, it is never taken for a job's pod."""

    def __init__(self, cluster, image=OPERATOR_IMAGE):
        self.cluster = cluster
        self._image = image
        self.namespace = cluster.create_namespace()
        self.log = _PodLogs(self)
        self._deployment = f"{api_path('deployments', self.namespace)}/{NAME}"
        enforced = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
        cluster.lab.request("PATCH", f"{api_path('namespaces')}/{self.namespace}", enforced)

    def __enter__(self):
        self._let_it_see_nodes()
        values = self.cluster.folder / ".operator-values.yaml"
        values.write_text(f"extraArgs: [{FORGET_DEVICE_FAULTS}]")
        # Another test's stand-in for a rival is none of this one's business.
        self.install(
            f"--image={self._image}", "--no-crds", "--trainjobs", "--ignore-rivals", f"--values={values}"
        )
        return self

    def __exit__(self, *_):
        try:
            self.check_log()
        finally:
            self.cluster.cli("uninstall", "-n", self.namespace, "--config", self.cluster.lab.kubeconfig)

    def check_log(self):
        """Nothing crashed, and no right was missing."""
        text = self.log.read_text()
        print(text)
        assert "Traceback" not in text
        denied = re.findall(rf':{NAME}\\" cannot (\w+) resource \\"([\w/]+)', text)
        assert not denied

    def install(self, *flags, **options):
        scope = "" if self.cluster.exclusive else self.cluster.namespace
        return self.cluster.cli(
            "install", "-n", self.namespace, f"--watch-namespace={scope}", *flags, **options
        )

    @property
    def pods(self):
        return self.cluster.lab.request("GET", api_path("pods", self.namespace))["items"]

    @property
    def process(self):
        pytest.skip("it needs the operator as a process of this machine")

    @property
    def arguments(self):
        pytest.skip("it gives the operator a file or a flag of its own")

    def start(self, *command):
        if command:
            pytest.skip("it runs a changed operator")
        self._scale(2)

    def kill(self):
        """Every replica, with no time to hand over. The lease goes too, to spare each test its expiry."""
        self.log.read_text()
        for pod in self.pods:
            for pid in self.cluster.lab.pids_of(pod["metadata"]["uid"]):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        self._scale(0)
        until(self._is_gone, "the operator's pods to go")
        self.cluster.lab.request("DELETE", api_path("leases", self.namespace))

    def _let_it_see_nodes(self):
        """A cluster-wide installation has that right, but tests side by side have one namespace each."""
        roles, metadata = (
            "/apis/rbac.authorization.k8s.io/v1/clusterrole",
            {"name": f"nodes-{self.namespace}"},
        )
        rules = [right.rule for right in JOB_PERMISSIONS if right.optional]
        subject = {"kind": "ServiceAccount", "name": NAME, "namespace": self.namespace}
        binding = {"roleRef": {"kind": "ClusterRole", **metadata}, "subjects": [subject]}
        self.cluster.lab.request("POST", f"{roles}s", {"metadata": metadata, "rules": rules})
        self.cluster.lab.request("POST", f"{roles}bindings", {"metadata": metadata, **binding})

    def _is_gone(self):
        deployment = self.cluster.lab.request("GET", self._deployment)
        is_seen = deployment["status"]["observedGeneration"] == deployment["metadata"]["generation"]
        return is_seen and not deployment["status"].get("replicas") and not self.pods

    def _scale(self, replicas):
        self.cluster.lab.request("PATCH", self._deployment, {"spec": {"replicas": replicas}})


class _PodLogs:
    """What the replicas have written, those that are gone included, as far as it was ever read."""

    def __init__(self, operator):
        self._operator = operator
        self._texts = {}

    def read_text(self):
        lab, pods = self._operator.cluster.lab, api_path("pods", self._operator.namespace)
        for pod in self._operator.pods:
            name = pod["metadata"]["name"]
            restarts = sum(each["restartCount"] for each in pod["status"].get("containerStatuses", ()))
            for run in range(max(restarts - 1, 0), restarts + 1):
                if text := lab.request("GET", f"{pods}/{name}/log", check=False, previous=run < restarts):
                    self._texts[name, run] = text
        return "".join(self._texts.values())
