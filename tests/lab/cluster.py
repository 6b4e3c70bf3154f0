"""The handle through which tests and the command line drive a cluster."""

import contextlib
import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

from . import api, certificates, cgroups, containers, control_plane, images, namespaces, tools
from .network import API_SERVER, MAX_NODES, SWITCH, ip
from .node import UPLINK, number_of
from .processes import LabError, run
from .requirements import why_unavailable
from .sandbox import Sandbox, spawn_role
from .state import State

NODE_CONDITION_TAINTS = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}
FIRST_SPARE = 101


class Cluster:
    """The cluster whose state is in `folder`. Tests get one from `Cluster.start`."""

    server = API_SERVER

    def __init__(self, folder, *, owner=None):
        """With `owner`, a pidfd, the cluster ends when that process does; without, at `down` alone."""
        self._state = State(Path(folder).resolve())
        self._owner = owner
        self._janitor = None
        self._control = Sandbox(self._state, "control")
        self._booted_here = {}

    @classmethod
    @contextlib.contextmanager
    def start(cls, nodes=3, python=sys.executable, mounts=()):
        """Run a fresh cluster for the length of a `with` block.

        Containers see `python` and the folders in `mounts`, read-only. No process, cgroup or file of the
        cluster is left afterwards, even if it fails to start or this process is killed.
        """
        if reason := why_unavailable():
            raise LabError(reason)
        with contextlib.ExitStack() as cleanup:
            folder = tempfile.mkdtemp(prefix="lab-")
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            owner = os.pidfd_open(os.getpid())
            cleanup.callback(os.close, owner)
            cluster = cls(folder, owner=owner)
            cleanup.callback(cluster.down)
            cluster.up(nodes=nodes, python=python, mounts=mounts)
            yield cluster

    @property
    def folder(self):
        """Holds the cluster's state, with each daemon's output under logs/."""
        return self._state.folder

    @property
    def kubeconfig(self):
        return self._state.kubeconfig

    @property
    def ca_file(self):
        return self._state.server_ca

    @property
    def token(self):
        """The administrator's bearer token."""
        return self._state.settings["token"]

    @property
    def env(self):
        """The variables to lay over `os.environ` for a client of this cluster."""
        return {"KUBECONFIG": str(self.kubeconfig), "PATH": tools.search_path()}

    @property
    def node_names(self):
        """Every node ever booted, dead or alive, but for the spare ones."""
        return sorted(
            (node for node in self._nodes if not self._state.spare_claim(node).exists()), key=number_of
        )

    @property
    def _nodes(self):
        """Read afresh, as other processes boot and remove nodes too."""
        names = [file.stem for file in self.folder.glob("node*.pid")]
        return {name: self._booted_here.get(name) or Sandbox(self._state, name) for name in names}

    def network(self):
        """Move the calling thread into the cluster's network for the length of a `with` block.

        Threads, processes and sockets made in the block stay in that network, where pods reach them at
        GATEWAY. Threads made earlier stay outside.
        """
        if (pid := self._control.first_pid()) is None:
            raise LabError(f"no cluster is up in {self.folder}")
        return namespaces.network_of(pid)

    def kubectl(self, *args, input=None, check=True):
        """Return kubectl's standard output. With `check`, a failure raises LabError with its stderr."""
        env = {**self.env, "HOME": str(self.folder)}  # Keeps its cache out of the user's home.
        with self.network():
            return run("kubectl", *args, input=input, check=check, env=env)

    def request(self, method, path, body=None, *, check=True, **params):
        """Return the API server's answer to the administrator. A failure raises LabError, or gives None."""
        with self.network(), contextlib.suppress(*([] if check else [LabError])):
            return api.request(self._state, method, path, body, params)
        return None

    def image(self, name, *entrypoint, user=""):
        """Publish an image with this entry point; with none, it idles until it is stopped."""
        images.write_image(self._state, name, entrypoint, user)

    def load_image(self, name, layout):
        """Publish the image that a builder has written to an OCI layout directory."""
        images.load_image(self._state, name, layout)

    def client_certificate(self, user, groups=()):
        """Return the paths of a certificate and a key that the API server accepts as `user`."""
        return certificates.issue(self._state, user, groups)

    def kill(self, node):
        """Cut a node's power: its pods die at once, and Kubernetes notices after about 50 s."""
        self._node(node).kill()

    def boot(self, node):
        """Start a new node, or an old one with an empty disk. Return once it accepts pods."""
        number_of(node)
        with self._logs_on_failure():
            self._wait_for_node(node, self._power_on(node))

    def partition(self, node):
        """Cut a node and its pods off from the rest of the cluster. They keep running."""
        with self.network():
            ip("link", "set", self._node(node).name, "down")

    def heal(self, node):
        with self.network():
            ip("link", "set", self._node(node).name, "up")

    @contextlib.contextmanager
    def spare_node(self):
        """Boot one more node for the length of a `with` block, and yield its name.

        It registers with the label and the taint SPARE, so it gets only the pods that ask for it. Afterwards
        the node, its Node object and its pods are gone, whatever was done to it.
        """
        node = self._claim_spare()
        try:
            self.boot(node)
            yield node
        finally:
            self._remove(node)

    @contextlib.contextmanager
    def api_server_away(self):
        """Kill the API server for the length of a `with` block, which ends once a new one is ready."""
        self._control.kill_daemon("kube-apiserver")
        try:
            yield
        finally:
            os.kill(self._control.first_pid(), control_plane.START_API_SERVER)
            with self._logs_on_failure():
                self._control.wait_until(
                    "the API server", lambda: self.request("GET", "/readyz", check=False)
                )

    def pids_of(self, pod_uid, container=None):
        """The host's ids of the processes in a pod's containers, or in the one named.

        They are in the order of their ids inside the container, so its PID 1 is first.
        """
        return containers.pids_of(self._state, pod_uid, container)

    def oom_kills_all(self, pod_uid, container=None):
        """End a `with` block once the container has run out of memory, and been killed as on cgroup v2."""
        return containers.oom_kills_all(self.pids_of(pod_uid, container)[0])

    def up(self, *, nodes, python, mounts):
        """Replace any cluster in the folder with a new one. Return once it accepts pods."""
        if not 0 <= nodes <= MAX_NODES:
            raise LabError(f"a cluster has 0 to {MAX_NODES} nodes, not {nodes}")
        if reason := why_unavailable():
            raise LabError(reason)
        self.down()
        self._state.create(python=python, mounts=mounts)
        try:
            if self._owner is not None:
                log = self._state.log("janitor")
                self._janitor = spawn_role(self._state, "janitor", log=log, owner=self._owner)
            tools.install()
            with self._logs_on_failure():
                self._start_machines(nodes)
        except BaseException:
            self.down()
            raise

    def down(self):
        """Remove the cluster's processes, cgroups and folder. A folder with no cluster is left alone."""
        if self._state.exists():
            for sandbox in [*self._nodes.values(), self._control]:
                sandbox.kill()
            for node in self._nodes:
                cgroups.remove(self._state.cgroup_ledger(node))
            shutil.rmtree(self.folder)
        self._booted_here.clear()
        if self._janitor:
            self._janitor.kill()
            self._janitor.wait()

    def _start_machines(self, nodes):
        images.write_stock_images(self._state)
        self._control.start("control", owner=self._owner)
        self._control.wait_until("the control plane", (self._state / "ready").exists)
        boot_ids = {f"node{number}": self._power_on(f"node{number}") for number in range(1, nodes + 1)}
        for node, boot_id in boot_ids.items():
            self._wait_for_node(node, boot_id)
        # No pod is admitted before the first exists, and none starts before the second.
        for required in ("serviceaccounts/default", "configmaps/kube-root-ca.crt"):
            path = f"/api/v1/namespaces/default/{required}"
            self._control.wait_until(required, lambda path=path: self.request("GET", path, check=False))

    def _claim_spare(self):
        """No name is used twice, so nothing that Kubernetes remembers of one spare can touch the next."""
        for number in range(FIRST_SPARE, MAX_NODES + 1):
            node = f"node{number}"
            with contextlib.suppress(FileExistsError):
                if node not in self._nodes:
                    self._state.spare_claim(node).touch(exist_ok=False)
                    return node
        raise LabError(f"the spare nodes' numbers, {FIRST_SPARE} to {MAX_NODES}, are used up")

    def _remove(self, node):
        self._wipe(node)
        (self._state / f"{node}.pid").unlink(missing_ok=True)
        self.request("DELETE", f"/api/v1/nodes/{node}", check=False)  # A test may have deleted it.
        # With no kubelet to confirm their end, Kubernetes would keep them for another minute.
        for pod in self.request("GET", "/api/v1/pods", fieldSelector=f"spec.nodeName={node}")["items"]:
            path = "/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"])
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}}
            self.request("DELETE", path, options, check=False)

    def _wipe(self, node):
        """Leave no process, cgroup, disk or link of the node."""
        if sandbox := self._nodes.get(node):
            sandbox.kill()
        cgroups.remove(self._state.cgroup_ledger(node))
        shutil.rmtree(self._state / node, ignore_errors=True)
        with self.network():
            ip("link", "delete", node, check=False)  # The kernel removes a dead node's link lazily.

    def _power_on(self, node):
        """Return the boot ID that the node will report."""
        boot_id = str(uuid.uuid4())
        self._wipe(node)
        with self.network():
            sandbox = self._booted_here[node] = Sandbox(self._state, node)
            sandbox.start("node", node, boot_id, owner=self._owner)
            ip("link", "add", node, "type", "veth", "peer", "name", UPLINK, "netns", sandbox.first_pid())
            ip("link", "set", node, "master", SWITCH, "up")
        return boot_id

    def _wait_for_node(self, node, boot_id):
        def accepts_pods():
            found = self.request("GET", f"/api/v1/nodes/{node}", check=False)
            return bool(found) and _is_ready(found, boot_id)

        self._nodes[node].wait_until("the Ready condition", accepts_pods)

    def _node(self, name):
        if name not in self._nodes:
            raise LabError(f"no node {name!r} among {self.node_names}")
        return self._nodes[name]

    @contextlib.contextmanager
    def _logs_on_failure(self):
        """Put the logs' last lines in the error, as the logs go when the cluster does."""
        try:
            yield
        except LabError as error:
            raise LabError(f"{error}\n{self._state.log_tails()}".rstrip()) from error


def _is_ready(node, boot_id):
    # A node that has just died still looks Ready; the boot ID tells its report from the new one.
    conditions = {
        condition["type"]: condition["status"] for condition in node["status"].get("conditions", [])
    }
    taints = {taint["key"] for taint in node["spec"].get("taints", [])}
    return (
        node["status"]["nodeInfo"]["bootID"] == boot_id
        and conditions.get("Ready") == "True"
        and not taints & NODE_CONDITION_TAINTS
    )
