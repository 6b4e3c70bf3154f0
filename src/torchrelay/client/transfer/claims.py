"""Let `cp` reach a claim that no job mounts, as `pvc/NAME`."""

from torchrelay.client.backend import Backend, ClusterAccess
from torchrelay.client.info import JobInfo, describe_all
from torchrelay.client.submit import apply_pod_security
from torchrelay.jobspec.builder import PyTorchJobBuilder
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.validation import is_dns_name

CLAIM_PREFIX = "pvc/"


def as_job(backend: Backend, namespace: str, name: str, path: str, image: str) -> tuple[JobInfo, str]:
    """Return a job that is never created and would mount the claim, and the path as that job would see it."""
    claim = name.removeprefix(CLAIM_PREFIX)
    if not is_dns_name(claim):
        raise TorchrelayError(f"{claim!r} is not a claim's name; 'kubectl get pvc' lists them")
    if not isinstance(backend, ClusterAccess):
        raise TorchrelayError("this machine has no claims; drop --local, or name a job")
    if ".." in path.split("/"):
        raise TorchrelayError(f"{path!r} may lead out of the claim; write it without ..")
    if not image:
        raise TorchrelayError(f"a pod has to mount {name}; give --image, with any image that has Python")
    built = PyTorchJobBuilder().name("pvc").image(image).command("true").datas({claim: f"/{name}"}).build()
    manifest = apply_pod_security(backend.api, namespace, built).manifest()
    manifest["metadata"] |= {"namespace": namespace, "uid": ""}
    return describe_all([manifest], [])[0], f"/{name}/{path.lstrip('/')}" if path else f"/{name}"
