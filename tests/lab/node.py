"""What runs in a node's sandbox: containerd, the kubelet and kube-proxy."""

import json
import re
import socket
from pathlib import Path

from . import certificates, cgroups, namespaces, network, tools
from .images import BASE_IMAGE
from .network import GATEWAY, ip
from .processes import LabError, run, spawn, succeeds, wait_until

UPLINK = "eth0"
BRIDGE = "cni0"
# The key of a spare node's label and of its NoSchedule taint. The value of both is the node's name.
SPARE = "lab.invalid/spare"
PRIVATE_FOLDERS = ["/run", "/var/log", "/var/lib/kubelet", "/var/lib/cni"]
# In the node's own /run, so the length of the state folder's path cannot exceed the limit on a socket's.
RUNTIME_SOCKET = "/run/containerd/containerd.sock"
# The kubelet writes these machine-wide unless it reads the values that it wants.
KUBELET_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
KUBELET_CONFIG = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "clusterDNS": [GATEWAY],
    "clusterDomain": "cluster.local",
    "containerRuntimeEndpoint": f"unix://{RUNTIME_SOCKET}",
    "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
}


def number_of(name):
    match = re.fullmatch(r"node([1-9][0-9]*)", name)
    if not match or int(match[1]) > network.MAX_NODES:
        raise LabError(f"nodes are named node1 to node{network.MAX_NODES}, not {name!r}")
    return int(match[1])


def start(state, name, boot_id):
    disk, number = state / name, number_of(name)

    def daemon(program, *flags):
        spawn(program, *flags, log=state.log(f"{name}-{program}"), cwd=disk)

    disk.mkdir()
    socket.sethostname(name)
    cgroups.enter_children(state.cgroup_name(name), ledger=state.cgroup_ledger(name))
    namespaces.unshare_cgroups()
    _make_mounts_private()
    _cover_sysctls(disk, {**KUBELET_SYSCTLS, "kernel/random/boot_id": boot_id})
    _join_network(number)

    _write_pod_network(disk, number)
    _write_container_spec(disk, state.settings["mounts"])
    _write_containerd_config(disk)
    daemon("containerd", "--config=containerd.toml")
    wait_until("containerd", lambda: succeeds("ctr", "--address", RUNTIME_SOCKET, "version"))

    (disk / "kubelet.json").write_text(json.dumps(KUBELET_CONFIG))
    # NodeRestriction holds only a kubelet that signs in as its node.
    certificate, key = certificates.issue(state, f"system:node:{name}", ["system:nodes"])
    identity = {"client-certificate": str(certificate), "client-key": str(key)}
    state.write_kubeconfig(disk / "kubeconfig", name, identity)
    marks = [f"--node-labels={SPARE}={name}", f"--register-with-taints={SPARE}={name}:NoSchedule"]
    daemon(
        "kubelet",
        f"--kubeconfig={disk / 'kubeconfig'}",
        "--config=kubelet.json",
        f"--node-ip={network.address(number)}",
        *(marks if state.spare_claim(name).exists() else ()),
    )
    daemon(
        "kube-proxy",
        f"--kubeconfig={state.kubeconfig}",
        "--masquerade-all",
        # Zeroes leave the machine's own settings alone.
        "--oom-score-adj=0",
        "--conntrack-max-per-core=0",
        "--conntrack-tcp-timeout-established=0",
        "--conntrack-tcp-timeout-close-wait=0",
    )


def _make_mounts_private():
    # Cut off from the host first; then shared again, as the kubelet requires.
    run("mount", "--make-rprivate", "/")
    run("mount", "--make-rshared", "/")
    cgroups.remount()
    for folder in PRIVATE_FOLDERS:
        Path(folder).mkdir(parents=True, exist_ok=True)
        run("mount", "-t", "tmpfs", "tmpfs", folder)


def _cover_sysctls(disk, values):
    """Make this node alone read `values`; the kernel's settings stay as they are."""
    for key, value in values.items():
        if (setting := Path("/proc/sys", key)).exists():
            cover = disk / key.replace("/", "-")
            cover.write_text(f"{value}\n")
            run("mount", "--bind", cover, setting)


def _join_network(number):
    wait_until("the node's link", lambda: succeeds("ip", "link", "show", UPLINK))
    network.add_bridge(BRIDGE, number)
    ip("link", "set", UPLINK, "master", BRIDGE, "up")
    ip("route", "add", network.SERVICES, "dev", BRIDGE)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    # A NodePort's packet for another node must be routed: a bridge never sends one back where it came from.
    # This setting is the network namespace's own.
    if (bridge_filter := Path("/proc/sys/net/bridge/bridge-nf-call-iptables")).exists():
        bridge_filter.write_text("0")


def _write_pod_network(disk, number):
    pods = {
        "subnet": network.SUBNET,
        "rangeStart": network.address(number, 2),
        "rangeEnd": network.address(number, 254),
    }
    services = {"dst": network.SERVICES, "gw": network.address(number)}
    ipam = {"type": "host-local", "ranges": [[pods]], "routes": [services]}
    plugin = {"type": "bridge", "bridge": BRIDGE, "ipam": ipam}
    (disk / "cni").mkdir()
    (disk / "cni/10-pods.conflist").write_text(
        json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [plugin]})
    )


def _write_container_spec(disk, mounts):
    """Every container sees `mounts` read-only, so no image needs to hold torch."""
    spec = json.loads(run("ctr", "oci", "spec"))
    spec["process"].pop("rlimits", None)
    spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
    spec["mounts"] += [
        {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]} for path in mounts
    ]
    (disk / "spec.json").write_text(json.dumps(spec))


def _write_containerd_config(disk):
    def quoted(path):
        return json.dumps(str(path), ensure_ascii=False)

    (disk / "containerd.toml").write_text(
        f"""\
version = 2
root = {quoted(disk / "containerd")}
[grpc]
address = {quoted(RUNTIME_SOCKET)}
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{BASE_IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".registry.mirrors."*"]
endpoint = ["http://{GATEWAY}:{network.REGISTRY_PORT}"]
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {quoted(tools.CNI_PLUGINS)}
conf_dir = {quoted(disk / "cni")}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = {quoted(disk / "spec.json")}
""",
        encoding="utf-8",
    )
