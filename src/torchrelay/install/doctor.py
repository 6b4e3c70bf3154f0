"""The checks of `torchrelay doctor`. They change nothing, and delete the one pod that they start."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

from torchrelay.dialects.trainer.runtimes import TORCH_DISTRIBUTED
from torchrelay.install import rbac
from torchrelay.install.conflicts import find_conflicts
from torchrelay.install.crds import crds_for, is_established
from torchrelay.install.lifecycle import (
    OperatorInstallation,
    at_most_one,
    installations,
    own_train_job_crds,
    pod_problems,
    read,
    watch_object,
)
from torchrelay.install.manifests import COORDINATOR_PORT, LABELS, NAME, coordinator_host, restricted
from torchrelay.kube import Api, ApiError, Resource
from torchrelay.kube.errors import suppress_status
from torchrelay.kube.resources import LEASES, PODS
from torchrelay.model.meta import Manifest

OK = "ok"
WARN = "warn"
FAIL = "FAIL"
SKIPPED = "skipped"

_REVIEWS = Resource("authorization.k8s.io/v1", "subjectaccessreviews")
_LOCAL_REVIEWS = Resource("authorization.k8s.io/v1", "localsubjectaccessreviews")
_ELECTION_SECONDS = 25
_SHOWN_PERMISSIONS = 4

_FATAL_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")
_SIZE = {"cpu": "100m", "memory": "64Mi"}
# A whole handshake, since a mesh or a standby accepts a connection that leads nowhere. It sends no secret.
_SCRIPT = """\
import socket, ssl, sys, time
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
for tries_left in (2, 1, 0):
    try:
        tls.wrap_socket(socket.create_connection((sys.argv[1], int(sys.argv[2])), 5)).close()
        break
    except OSError as error:
        time.sleep(1) if tries_left else sys.exit(str(error))
"""


class CheckResult(NamedTuple):
    status: str
    text: str
    """What is healthy, or what is wrong and how to fix it."""


def run_checks(
    api: Api, namespace: str | None, default: str, seconds: float, *, trainjobs: bool = False
) -> Iterator[tuple[str, CheckResult]]:
    """Yield each check's name and result, for the operator that is in `namespace` or runs its jobs.

    `default` is the caller's own namespace, and `seconds` limits each wait. With `trainjobs`, it looks for
    Kubeflow Trainer's controller even if the operator does not run TrainJobs yet.
    """
    yield "crds", _run_check(partial(_check_crds, api))
    try:
        found = _choose(installations(api, namespace or default), namespace)
    except ApiError as error:
        yield "operator", _result_of_error(error)
        return
    home, watched = (found.namespace, found.settings.watch_namespace) if found else ("", namespace or "")
    if found is None:
        missing = f"none is installed for {namespace}" if namespace else "none is installed"
        yield "operator", CheckResult(FAIL, f"{missing}; run 'torchrelay install --image IMAGE'")
        yield "rivals", _check_conflicts(api, home, watched, trainjobs=trainjobs)
        return
    if found.settings.trainjobs:
        yield "trainjobs", _run_check(partial(_check_train_jobs, api))
    yield "rights", _run_check(partial(_check_rbac, api, found))
    operator = _run_check(partial(_check_operator, api, found, seconds))
    yield "operator", operator
    yield "rivals", _check_conflicts(api, home, watched, trainjobs=trainjobs or found.settings.trainjobs)
    if operator.status == FAIL:
        yield "coordinator", CheckResult(SKIPPED, "fix the operator first")
    else:
        source = watched or (namespace if namespace and namespace != home else default)
        yield "coordinator", _run_check(partial(_check_coordinator, api, found, source, seconds))


def _choose(found: list[OperatorInstallation], namespace: str | None) -> OperatorInstallation | None:
    if namespace is None:
        return at_most_one(found)
    at_home = [each for each in found if each.namespace == namespace]
    return at_most_one(
        at_home or [each for each in found if each.settings.watch_namespace in ("", namespace)]
    )


def _run_check(check: Callable[[], CheckResult]) -> CheckResult:
    try:
        return check()
    except ApiError as error:
        return _result_of_error(error)


def _result_of_error(error: ApiError) -> CheckResult:
    if error.status == 401:
        raise error
    return CheckResult(SKIPPED if error.status == 403 else FAIL, str(error))


def _check_crds(api: Api) -> CheckResult:
    wanted = crds_for(api)
    problems = [
        f"{crd['metadata']['name']} {problem}"
        for crd in wanted
        if (problem := _crd_problem(read(api, crd), crd))
    ]
    if problems:
        return CheckResult(FAIL, f"{', and '.join(problems)}; run 'torchrelay install --crds-only'")
    return CheckResult(OK, f"{' and '.join(crd['metadata']['name'] for crd in wanted)} are current")


def _check_train_jobs(api: Api) -> CheckResult:
    problems = [
        f"{crd['metadata']['name']} {problem}"
        for crd in own_train_job_crds(api)
        if (problem := _crd_problem(read(api, crd), crd))
    ]
    fix = "run 'torchrelay install --trainjobs-only'"
    if problems:
        return CheckResult(FAIL, f"{', and '.join(problems)}; {fix}")
    if read(api, TORCH_DISTRIBUTED) is None:
        return CheckResult(WARN, f"the SDK's default runtime, torch-distributed, is missing; {fix}")
    return CheckResult(OK, "their CRDs and the runtime torch-distributed are installed")


def _crd_problem(stored: Manifest | None, wanted: Manifest) -> str | None:
    if stored is None:
        return "is missing"
    if wanted["spec"]["versions"][0] not in stored["spec"]["versions"]:
        return "is not this release's"
    return None if is_established(stored) else "is not established"


def _check_rbac(api: Api, installation: OperatorInstallation) -> CheckResult:
    settings, home = installation.settings, installation.namespace
    needed = [
        (permission, namespace)
        for permissions, namespace in (
            (rbac.JOB_PERMISSIONS, settings.watch_namespace),
            (rbac.OWN_NAMESPACE_PERMISSIONS, home),
        )
        for permission in permissions
        if all(condition.holds(settings.values) for condition in permission.conditions)
    ]
    lacking = {
        what: permission
        for permission, namespace in needed
        for what in _denied(api, home, permission, namespace)
    }
    if not lacking:
        return CheckResult(OK, f"service account {home}/{NAME} has all that it needs")
    shown, more = ", ".join(list(lacking)[:_SHOWN_PERMISSIONS]), len(lacking) - _SHOWN_PERMISSIONS
    return CheckResult(
        WARN if all(permission.optional for permission in lacking.values()) else FAIL,
        f"the operator may not {shown}{f' or do {more} more things' if more > 0 else ''}; "
        f"{_reinstall(installation)}",
    )


def _denied(api: Api, home: str, permission: rbac.Permission, namespace: str) -> Iterator[str]:
    """Yield the parts of `permission` that the operator lacks.

    With a namespace it uses a LocalSubjectAccessReview, which that namespace's administrator may create.
    """
    rule = permission.rule
    path = _LOCAL_REVIEWS.path(namespace) if namespace else _REVIEWS.path()
    subject = {
        "user": f"system:serviceaccount:{home}:{NAME}",
        "groups": ["system:authenticated", "system:serviceaccounts", f"system:serviceaccounts:{home}"],
    }
    for group, target, verb in product(rule["apiGroups"], rule["resources"], rule["verbs"]):
        resource, slash, subresource = target.partition("/")
        act = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
        review = subject | {"resourceAttributes": act | {"namespace": namespace, "name": permission.name}}
        if not api.request("POST", path, body={"spec": review})["status"]["allowed"]:
            yield f"{verb} {resource}{group and '.'}{group}{slash}{subresource}"


def _check_operator(api: Api, installation: OperatorInstallation, seconds: float) -> CheckResult:
    home, deployment = installation.namespace, installation.deployment
    wanted, ready = deployment["spec"]["replicas"], deployment.get("status", {}).get("readyReplicas", 0)
    if not wanted:
        return CheckResult(
            FAIL, f"it has no replicas; run 'kubectl scale -n {home} deployment/{NAME} --replicas=2'"
        )
    count, logs = f"{ready} of {wanted} replicas are ready", f"see 'kubectl logs -n {home} deployment/{NAME}'"
    problem = "" if installation.is_rolled_out else installation.problem(api)
    if not ready:
        return CheckResult(FAIL, f"{count}{problem and f' ({problem})'}; fix that, or {logs}")
    leader = _leader(api, home, min(seconds, _ELECTION_SECONDS))
    if leader is None:
        return CheckResult(FAIL, f"{count}, but none leads; {logs}")
    text = (
        f"{count} in {home}, for {installation.settings.watch_namespace or 'all namespaces'}; {leader} leads"
    )
    if installation.is_rolled_out:
        return CheckResult(OK, text)
    return CheckResult(
        WARN,
        f"{text}, but a rollout is unfinished{problem and f' ({problem})'}; "
        f"see 'kubectl rollout status -n {home} deployment/{NAME}'",
    )


def _leader(api: Api, namespace: str, seconds: float) -> str | None:
    """Return the pod that is seen to renew the Lease, or None. Watching needs no agreement of clocks."""
    synced = False
    with watch_object(api, LEASES.path(namespace), rbac.LEASE, seconds) as watch:
        for change, lease in watch:
            if synced and change != "DELETED" and (holder := lease["spec"].get("holderIdentity")):
                return str(holder).partition("_")[0]  # The pod's name.
            synced = synced or change == "SYNCED"
    return None


def _check_conflicts(api: Api, home: str, watched: str, *, trainjobs: bool) -> CheckResult:
    conflicts = find_conflicts(api, home, watched, trainjobs=trainjobs)
    if conflicts is None:
        return CheckResult(SKIPPED, "you may not list the whole cluster's workloads and webhooks")
    if conflicts:
        return CheckResult(FAIL, ". Also, ".join("; ".join(conflict) for conflict in conflicts))
    return CheckResult(OK, "no other operator runs the same jobs")


def _check_coordinator(
    api: Api, installation: OperatorInstallation, source: str, seconds: float
) -> CheckResult:
    home = installation.namespace
    address = f"{coordinator_host(home)}:{COORDINATOR_PORT}"
    try:
        problem = _run_probe(api, installation, source, seconds)
    except _ProbeNotRun as error:
        return CheckResult(
            FAIL,
            f"no pod with the operator's image could run in {source} ({error}); fix that, and try again",
        )
    if problem:
        return CheckResult(
            FAIL,
            f"a pod in {source} cannot reach {address} ({problem}); "
            f"check the Service, DNS, and the NetworkPolicies of {source} and {home}",
        )
    return CheckResult(OK, f"a pod in {source} reached {address}")


def _reinstall(installation: OperatorInstallation) -> str:
    if installation.helm_release:
        return f"run 'helm upgrade' for the release {installation.helm_release}"
    return f"run 'torchrelay install -n {installation.namespace}'"


class _ProbeNotRun(Exception):
    """The probe pod never ran."""


def _run_probe(api: Api, installation: OperatorInstallation, namespace: str, seconds: float) -> str | None:
    """Return why a pod in `namespace` cannot reach the coordinator, or None if it can.

    The probe pod uses the operator's image, and is always deleted.
    """
    settings, host = installation.settings, coordinator_host(installation.namespace)
    container = {
        "name": "probe",
        "image": settings.image,
        "command": ["python", "-I", "-S", "-c", _SCRIPT, host, str(COORDINATOR_PORT)],
        "resources": {"requests": _SIZE, "limits": _SIZE | {"cpu": "1"}},
    }
    spec = restricted(container) | {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "activeDeadlineSeconds": int(seconds) + 1,
        "terminationGracePeriodSeconds": 1,
        "imagePullSecrets": settings.image_pull_secrets or None,
        "tolerations": settings.tolerations,
    }
    pod = {"metadata": {"generateName": "torchrelay-doctor-", "labels": LABELS}, "spec": spec}
    name = api.request("POST", PODS.path(namespace), body=pod)["metadata"]["name"]
    try:
        return _wait_for_probe(api, namespace, name, seconds)
    finally:
        with suppress_status(404):
            api.request("DELETE", PODS.path(namespace, name))


def _wait_for_probe(api: Api, namespace: str, name: str, seconds: float) -> str | None:
    problem = f"it has not run within {seconds:g} s"
    with watch_object(api, PODS.path(namespace), name, seconds) as watch:
        for pod in (pod for _, pod in watch if pod):
            problem = next(pod_problems(pod), problem)
            # By container, as an injected sidecar keeps the pod running.
            for container in pod["status"].get("containerStatuses", ()):
                if container["name"] == "probe" and (terminated := container["state"].get("terminated")):
                    if terminated["exitCode"] not in (0, 1):
                        raise _ProbeNotRun(problem)
                    return problem if terminated["exitCode"] else None
                if container["state"].get("waiting", {}).get("reason") in _FATAL_REASONS:
                    raise _ProbeNotRun(problem)
    raise _ProbeNotRun(problem)
