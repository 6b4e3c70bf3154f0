"""The checks of a built job that depend on where it goes."""

from collections.abc import Callable

from msgspec.structs import replace

from torchrelay.client.backend import Backend
from torchrelay.client.kubernetes.access import translated_errors
from torchrelay.client.kubernetes.pod_security import required_standard
from torchrelay.jobspec import checks, options, volumes
from torchrelay.jobspec.builder import BuiltJob, refuse
from torchrelay.kube import Api
from torchrelay.model.job import OUTPUT_ANNOTATION
from torchrelay.model.meta import Manifest
from torchrelay.protocol.variables import OUTPUT_VARIABLE


def with_output_of(old: Manifest, job: BuiltJob) -> BuiltJob:
    inherited = old["metadata"].get("annotations", {}).get(OUTPUT_ANNOTATION)
    if job.args.output or not inherited or OUTPUT_VARIABLE in dict(job.args.env):
        return job
    heir = BuiltJob(replace(job.args, output=inherited))
    refuse(checks.problems(heir.args))
    heir.notes = job.notes
    return heir


def require_lasting_output(job: BuiltJob) -> None:
    """For a cluster."""
    named = options.read_output(job.args.output.removeprefix("file://"))
    if named.is_folder:
        mount = volumes.holder(named.root, volumes.mounts(job.args, token=""))
        if not (mount and mount.flag in volumes.LASTING):
            refuse([("--output", f"{named.root} would be lost with its pod; give PVC:/path or a URL")])


def fitted_to_namespace(api: Api, namespace: str, job: BuiltJob) -> BuiltJob:
    """Return the job with what the namespace's Pod Security Standard asks of its pods."""
    role, *_ = job.manifest()["spec"]["pytorchReplicaSpecs"].values()
    with translated_errors():
        standard = required_standard(api, namespace, role["template"])
    if not standard:
        return job
    fitted = BuiltJob(replace(job.args, pod_security=standard))
    refuse(checks.problems(fitted.args))
    fitted.notes = job.notes
    return fitted


def check_references(
    backend: Backend, namespace: str, job: BuiltJob, notify: Callable[[str], None], *, strictly: bool
) -> None:
    """A missing object may yet come, as from a secrets operator. No running job is given up in that hope."""
    missing = backend.missing_references(namespace, job.args, with_data=strictly)
    if strictly:
        refuse([(flag, f"{problem}; create it first") for flag, problem in missing])
    for flag, problem in missing:
        notify(f"{job.name}: {flag}: {problem}, and no pod starts until there is")
