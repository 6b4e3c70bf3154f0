"""Where a job's TensorBoard logs lie, and whether its agents must send them to TensorBoard's pod."""

from torchrelay.model.job import Job, is_within, resolve_logdir
from torchrelay.model.meta import Manifest


def log_location(job: Job) -> tuple[str, list[Manifest]]:
    """Return the log directory, and the one mount of the chief's that holds it, if any does."""
    trainer = job.chief.role.main_container
    logdir = resolve_logdir(job.logdir or "", trainer.get("workingDir", "/"))
    mounts = [each for each in trainer.get("volumeMounts", ()) if is_within(logdir, each["mountPath"])]
    return logdir, sorted(mounts, key=lambda each: len(each["mountPath"]))[-1:]


def mirrors_logs(job: Job) -> bool:
    """Return whether a supervised job writes them to an emptyDir, which no other pod can mount."""
    state = job.status.supervision
    # An agent too old for its arguments to be in variables has no receiver either.
    if job.logdir is None or job.kubedl or not (state and state.arguments_in_variables):
        return False
    mounted = {each["name"] for each in log_location(job)[1]}
    volumes = job.chief.role.pod_spec.get("volumes", ())
    return any(each["name"] in mounted and "emptyDir" in each for each in volumes)
