"""The two backends behind one interface, driven as users drive them."""

import json
import os
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.lab import BASE_IMAGE, GATEWAY
from tests.support import CHECKOUT, manifests, until
from torchrelay import Client
from torchrelay.agent.processes import kill_owned_by
from torchrelay.local.host_resources import reserve_port

TORCHRELAY = str(Path(sys.executable).with_name("torchrelay"))
ARENA = str(Path(sys.executable).with_name("arena"))
API_OF = {
    "pytorchjobs": "apis/kubeflow.org/v1",
    "kubedljobs": "apis/training.kubedl.io/v1alpha1",
    "trainjobs": "apis/trainer.kubeflow.org/v1alpha1",
    "trainingruntimes": "apis/trainer.kubeflow.org/v1alpha1",
    "deployments": "apis/apps/v1",
    "replicasets": "apis/apps/v1",
    "horizontalpodautoscalers": "apis/autoscaling/v2",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "ingresses": "apis/networking.k8s.io/v1",
    "leases": "apis/coordination.k8s.io/v1",
}
JOB_KINDS = ("pytorchjobs", "kubedljobs")
PARAMETER_OF = {"--selector": "labelSelector", "--field-selector": "fieldSelector"}
FORGET_DEVICE_FAULTS = "--device-fault-ttl=0"
"""Tests side by side share the nodes, so one's device fault must not steer another's pods."""


def run_cli(*arguments, code=0, input=None, env=None, program=TORCHRELAY, timeout=200, **options):
    done = subprocess.run(
        [program, *map(str, arguments)],
        input=input,
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=timeout,
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def refusal(*arguments, **options):
    """The one line that a command prints as it fails."""
    done = run_cli(*arguments, code=1, **options)
    assert done.stdout == ""
    [line] = done.stderr.splitlines()
    return line


class BackendFixture:
    """`folder` is seen by the test and by the job's containers, at the same path."""

    namespace = "default"

    def __init__(self, folder):
        self.folder = folder

    @property
    def client(self):
        return Client(notify=lambda _: None)

    def cli(self, *arguments, **options):
        return run_cli(*arguments, **options)

    def arena(self, *arguments, **options):
        return run_cli(*arguments, program=ARENA, **options)

    def submit(self, *flags, name="train", **options):
        return self.arena("submit", "pytorch", f"--name={name}", f"--image={BASE_IMAGE}", *flags, **options)

    def role(self, script, replicas=None, policy=None, *, pod=None, **container):
        """A role that runs a shell script in `folder`. In it, `gate NAME` waits for `open_gate(NAME)`."""
        prelude = 'cd "$0"; trap "exit 143" TERM; gate() { until test -e "$1"; do sleep 0.05; done; }\n'
        volume = {"name": "shared", "hostPath": {"path": str(self.folder)}}
        return manifests.role(
            ["sh", "-c", prelude + script.replace("$", "$$"), str(self.folder)],
            replicas,
            policy,
            pod={"volumes": [volume], **(pod or {})},
            volumeMounts=[{"name": "shared", "mountPath": str(self.folder)}],
            **container,
        )

    def open_gate(self, name):
        (self.folder / name).touch()

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def apply(self, manifest, *flags, **options):
        return self.cli("apply", "-f", "-", *flags, input=json.dumps(manifest), **options)

    def job(self, name="train"):
        with self.client as client:
            return client.get(name)

    def status(self, name="train"):
        return self.job(name).manifest.get("status", {})

    def pods(self, name="train"):
        """Each pod's status, by its name less the job's."""
        return {each.name.removeprefix(f"{name}-"): each.status for each in self.job(name).instances}

    def until_state(self, state, name="train"):
        return until(lambda: (job := self.job(name)).state == state and job, f"{name} to be {state}")

    def until_pods(self, pods, name="train"):
        until(lambda: self.pods(name) == pods, f"the pods {pods}")


class LocalFixture(BackendFixture):
    host = "127.0.0.1"
    """Where the job's containers reach a server that the test starts."""

    def clean_up(self):
        for file in Path(os.environ["TORCHRELAY_HOME"]).glob("jobs/*/*/job.json"):
            kill_owned_by(json.loads(file.read_text())["manifest"]["metadata"]["uid"])
            assert "Traceback" not in file.with_name("supervisor.log").read_text()


def api_path(kind, namespace=None):
    scope = f"/namespaces/{namespace}" if namespace else ""
    plural = "pytorchjobs" if kind in JOB_KINDS else kind
    return f"/{API_OF.get(kind, 'api/v1')}{scope}/{plural}"


class ClusterFixture(BackendFixture):
    host = GATEWAY

    def __init__(self, lab, folder, *, exclusive, namespace_prefix="test-"):
        super().__init__(folder)
        self.lab = lab
        self.exclusive = exclusive
        self.operator = None
        """Only a test that is marked `own_operator` or `exclusive` has one."""
        self._namespaces = []
        self._pollers = {}
        self.namespace = self.create_namespace(f"{namespace_prefix}{uuid.uuid4().hex[:8]}")
        if exclusive:
            self._clean(self._namespaces_in_use())
            until(lambda: not self._namespaces_in_use(), "earlier tests' pods to end")

    def job(self, name="train"):
        """Tests poll this, so a client and its connection are kept for as long as the environment holds."""
        environment = frozenset(os.environ.items())
        if environment not in self._pollers:
            self._pollers[environment] = self.client
        return self._pollers[environment].get(name)

    def kubectl(self, *arguments, **options):
        return self.lab.kubectl("--namespace", self.namespace, *arguments, **options)

    def objects(self, kinds, *flags):
        """By name. `kinds` are plurals joined by commas, and `flags` are kubectl's selectors."""
        params = {PARAMETER_OF[flag]: value for flag, value in (each.split("=", 1) for each in flags)}
        return {
            each["metadata"]["name"]: each
            for kind in kinds.split(",")
            for each in self.lab.request("GET", api_path(kind, self.namespace), **params)["items"]
        }

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        self.lab.request("POST", f"{api_path('pods', self.namespace)}/{pod}/eviction", eviction)

    def establish(self, crd):
        """Another test may be making the same one."""
        request, spec = self.lab.request, crd["spec"]
        request("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd, check=False)
        path = f"/apis/{spec['group']}/{spec['versions'][0]['name']}/{spec['names']['plural']}"
        until(lambda: request("GET", path, check=False), f"{path} to be served")

    def event_reasons(self):
        events = self.objects("events", "--field-selector=involvedObject.kind=PyTorchJob").values()
        return {(each["type"], each["reason"]) for each in events}

    def create_namespace(self, name=None):
        """Returns its name. Its jobs and pods go when the test ends."""
        name = name or f"test-{uuid.uuid4().hex[:8]}"
        self.lab.request("POST", api_path("namespaces"), {"metadata": {"name": name}})
        self._namespaces.append(name)
        until(lambda: self.lab.request("GET", f"{api_path('serviceaccounts', name)}/default", check=False))
        return name

    def write_kubeconfig(self, path, user=None, **cluster):
        cluster = {"server": self.lab.server, "certificate-authority": str(self.lab.ca_file), **cluster}
        context = {"cluster": "lab", "user": "me", "namespace": self.namespace}
        config = {
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "me", "user": user or {"token": self.lab.token}}],
            "contexts": [{"name": "lab", "context": context}],
        }
        path.write_text(json.dumps(config))
        return path

    def user_with(self, *rules, cluster_role=None):
        """Return the kubeconfig of a new user who has these RBAC rules and that role in the namespace."""
        name = f"user-{uuid.uuid4().hex[:8]}"
        rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.namespace}"
        self.lab.request("POST", f"{rbac}/roles", {"metadata": {"name": name}, "rules": rules})
        for kind, role in {"ClusterRole": cluster_role, "Role": name}.items():
            if role:
                binding = {
                    "metadata": {"generateName": f"{name}-"},
                    "roleRef": {"kind": kind, "name": role},
                    "subjects": [{"kind": "User", "name": name}],
                }
                self.lab.request("POST", f"{rbac}/rolebindings", binding)
        # The authorizer learns of roles and bindings through a watch.
        group, resource, verb = (rules[0][key][0] for key in ("apiGroups", "resources", "verbs"))
        resource, _, subresource = resource.partition("/")
        action = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
        review = {"spec": {"user": name, "resourceAttributes": action | {"namespace": self.namespace}}}
        reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
        until(lambda: self.lab.request("POST", reviews, review)["status"]["allowed"], f"{name}'s role")
        return self.write_kubeconfig(self.folder / name, {"token": self.lab.token, "as": name})

    def clean_up(self):
        for client in self._pollers.values():
            client.close()
        self._clean({*self._namespaces, *(self._namespaces_in_use() if self.exclusive else ())})

    def _namespaces_in_use(self):
        lists = (self.lab.request("GET", api_path(kind)) for kind in (*JOB_KINDS, "pods"))
        return {each["metadata"]["namespace"] for listed in lists for each in listed["items"]}

    def _clean(self, namespaces):
        for namespace in namespaces:
            # Pods first, as the garbage collector would give them 30 s; and last, as owners make them again.
            for kind in ("pods", "trainjobs", *JOB_KINDS, "deployments", "replicasets", "pods"):
                self.lab.request("DELETE", api_path(kind, namespace), {"gracePeriodSeconds": 1})
            self._release_pods(namespace)

    def _release_pods(self, namespace):
        """No operator is left to remove KubeDL's finalizer, and a test that failed may have left its own."""
        path = api_path("pods", namespace)
        for pod in self.lab.request("GET", path)["items"]:
            if pod["metadata"].get("finalizers"):
                patch = {"metadata": {"finalizers": None}}
                self.lab.request("PATCH", f"{path}/{pod['metadata']['name']}", patch, check=False)


class OperatorProcess:
    def __init__(self, log, *arguments, command=(TORCHRELAY,), env=None):
        self.log = log
        self._env = env
        self._command = command
        self._port = reserve_port(GATEWAY)  # Agents must find the operator again after a restart.
        self.arguments = [
            f"--advertise={GATEWAY}:{self._port.getsockname()[1]}",
            FORGET_DEVICE_FAULTS,
            *arguments,
        ]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        self._port.close()
        text = self.log.read_text()
        print(text)
        assert "Traceback" not in text

    def start(self, *command):
        words = [*(command or self._command), "operator", *self.arguments]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(words, stdout=log, stderr=log, cwd=CHECKOUT, env=self._env)

    def kill(self):
        self.process.kill()
        self.process.wait()


class SharedOperator(OperatorProcess):
    """One operator for all of a worker's tests that leave it alone, as starting one costs a second of CPU."""

    namespace_prefix = f"shared-{uuid.uuid4().hex[:4]}-"

    def __init__(self, lab, folder):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "KUBECONFIG": str(lab.kubeconfig),
            "SHARED_NAMESPACE_PREFIX": self.namespace_prefix,
        }
        command = (sys.executable, "-m", "tests.support.shared_operator")
        super().__init__(folder / "operator.log", "--trainjobs", command=command, env=env)

    @contextmanager
    def checking_log(self):
        """Print what the operator logs during the block, and fail if it crashed."""
        start = self.log.stat().st_size
        yield
        text = self.log.read_bytes()[start:].decode()
        print(text)
        assert "Traceback" not in text
        assert self.process.poll() is None
