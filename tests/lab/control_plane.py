"""What runs in the control plane's sandbox: etcd, the Kubernetes daemons, DNS and the registry."""

import signal
import socket
import threading

from . import certificates, images, network
from .network import GATEWAY
from .processes import run, spawn, succeeds, wait_until

ETCD = "http://127.0.0.1:2379"
# Sent to the sandbox's first process, as only a process inside can start another there.
START_API_SERVER = signal.SIGUSR1
# Besides the default ones. OpenShift turns on the first, and the CIS benchmark asks for the others.
ADMISSION_PLUGINS = ("OwnerReferencesPermissionEnforcement", "NodeRestriction", "DenyServiceExternalIPs")
COREFILE = f"""\
cluster.local in-addr.arpa {{
    bind {GATEWAY}
    kubernetes cluster.local in-addr.arpa {{
        kubeconfig kubeconfig
    }}
}}
. {{
    bind {GATEWAY}
    template ANY ANY {{
        rcode NXDOMAIN
    }}
}}
"""


def start(state):
    """Return once the API server and DNS answer. Relative paths are in the state folder."""

    def daemon(program, *flags):
        spawn(program, *flags, log=state.log(program), cwd=state.folder)

    network.add_bridge(network.SWITCH, 0)
    threading.Thread(target=images.Registry(state).serve_forever, daemon=True).start()
    run("openssl", "genrsa", "-out", state / "service-accounts.key", "2048")
    (state / "tokens.csv").write_text(f'{state.settings["token"]},admin,1,"system:masters"\n')
    (state / "Corefile").write_text(COREFILE)
    state.write_kubeconfig(state.kubeconfig, "admin", {"token": state.settings["token"]})

    addresses = (f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}")
    daemon("etcd", "--data-dir=etcd", "--unsafe-no-fsync", *addresses)
    api_server = (
        "kube-apiserver",
        f"--etcd-servers={ETCD}",
        "--cert-dir=certs",
        f"--advertise-address={GATEWAY}",
        f"--service-cluster-ip-range={network.SERVICES}",
        "--service-account-key-file=service-accounts.key",
        "--service-account-signing-key-file=service-accounts.key",
        "--service-account-issuer=https://lab.invalid",
        "--token-auth-file=tokens.csv",
        f"--client-ca-file={certificates.create_authority(state)}",
        "--authorization-mode=Node,RBAC",
        f"--enable-admission-plugins={','.join(ADMISSION_PLUGINS)}",
        "--kubelet-preferred-address-types=InternalIP",
    )
    daemon(*api_server)
    signal.signal(START_API_SERVER, lambda *_: daemon(*api_server))
    wait_until("the API server", lambda: succeeds("kubectl", "get", "--raw=/readyz"))

    sole_client = ("--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0")
    daemon(
        "kube-controller-manager",
        *sole_client,
        "--kube-api-qps=200",
        "--kube-api-burst=400",
        # One test's dead node must not slow or stop evictions from another's.
        "--node-eviction-rate=10",
        "--unhealthy-zone-threshold=1",
        "--service-account-private-key-file=service-accounts.key",
        f"--root-ca-file={state.server_ca}",
    )
    daemon("kube-scheduler", *sole_client)
    daemon("coredns", "-conf", "Corefile")
    wait_until("DNS", _dns_listens)


def _dns_listens():
    with socket.socket() as probe:
        return probe.connect_ex((GATEWAY, 53)) == 0
