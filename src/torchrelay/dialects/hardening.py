"""Pod settings for hardened clusters: the Pod Security Standards, and opting out of Istio's sidecar."""

from torchrelay.model.meta import Manifest

BASELINE = "baseline"
RESTRICTED = "restricted"

NON_ROOT_ID = 1000
"""The user to run as. The kubelet refuses `runAsNonRoot` for an image whose user is root, as in PyTorch's."""

ISTIO_INJECT = "sidecar.istio.io/inject"
ISTIO_SIDECAR = "istio-proxy"
NO_SIDECAR = {ISTIO_INJECT: "false"}


def restricted_pod_context(*, has_claims: bool) -> Manifest:
    context = {
        "runAsNonRoot": True,
        "runAsUser": NON_ROOT_ID,
        "runAsGroup": NON_ROOT_ID,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    # A new block volume belongs to root.
    return context | ({"fsGroup": NON_ROOT_ID, "fsGroupChangePolicy": "OnRootMismatch"} if has_claims else {})


def restricted_container_context() -> Manifest:
    return {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
