"""Find other operators that act on the same jobs, and the webhooks that they leave behind."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from torchrelay.dialects import trainer
from torchrelay.install.manifests import NAME, SELECTOR
from torchrelay.kube import Api, ApiError, Resource
from torchrelay.kube.resources import DEPLOYMENTS
from torchrelay.model.meta import Manifest

_STATEFUL_SETS = Resource("apps/v1", "statefulsets")
_WEBHOOKS = Resource("admissionregistration.k8s.io/v1", "validatingwebhookconfigurations")
_MUTATING_WEBHOOKS = Resource("admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations")
_TRAINER_IMAGE = "trainer-controller-manager"
_KUBEFLOW_WEBHOOK = "validator.pytorchjob.training-operator.kubeflow.org"
_TITLES_BY_IMAGE = {
    "training-operator": "Kubeflow's training-operator",
    "pytorch-operator": "Kubeflow's pytorch-operator",
    "kubedl": "KubeDL",
}


class Conflict(NamedTuple):
    problem: str
    fix: str


def find_conflicts(api: Api, home: str, watched: str, *, trainjobs: bool = False) -> list[Conflict] | None:
    """Return the conflicts for an operator in `home` that runs the jobs of `watched` (empty for all).

    Return None if the caller may not list the cluster's workloads.
    """
    try:
        workloads = {kind.plural: api.items(kind.path()) for kind in (DEPLOYMENTS, _STATEFUL_SETS)}
        configurations = {
            kind.plural: api.items(kind.path()) for kind in (_WEBHOOKS, _MUTATING_WEBHOOKS)[: 1 + trainjobs]
        }
    except ApiError as error:
        if error.status != 403:
            raise
        return None
    operators = (
        conflict
        for plural, listed in workloads.items()
        for workload in listed
        for conflict in conflicts_in(workload, plural.removesuffix("s"), home, watched, trainjobs=trainjobs)
    )
    webhooks = (
        conflict
        for plural, listed in configurations.items()
        for each in listed
        for conflict in _webhooks_in(each, plural.removesuffix("s"), trainjobs=trainjobs)
    )
    return [*operators, *webhooks]


def conflicts_in(
    workload: Manifest, kind: str, home: str, watched: str, *, trainjobs: bool = False
) -> Iterator[Conflict]:
    """Yield the conflicts that one workload causes.

    Other operators are recognised by the last part of their image's name, which mirrors keep.
    """
    namespace, name = workload["metadata"]["namespace"], workload["metadata"]["name"]
    if not workload["spec"].get("replicas", 1) or (namespace, name) == (home, NAME):
        return
    is_ours = SELECTOR.items() <= workload["metadata"].get("labels", {}).items()
    for container in workload["spec"]["template"]["spec"]["containers"]:
        image = re.split("[:@]", container.get("image", "").rpartition("/")[2])[0]
        words = [*container.get("command", ()), *container.get("args", ())]
        variables = {each["name"]: _value(each, namespace) for each in container.get("env", ())}
        scopes = _flag(words, "namespace") or [variables.get("KUBEFLOW_NAMESPACE", "")]
        stop = f"stop it, which stops no job: kubectl scale -n {namespace} {kind}/{name} --replicas=0"
        if trainjobs and image == _TRAINER_IMAGE:  # It serves all namespaces.
            yield Conflict("Kubeflow Trainer's controller runs the same TrainJobs", stop)
        if watched and scopes[-1] not in ("", watched):
            continue
        if is_ours:
            yield Conflict(
                f"another torchrelay, in {namespace}, runs the same jobs",
                f"upgrade it with 'install -n {namespace}', or remove it with 'uninstall -n {namespace}'",
            )
            return
        if image in _TITLES_BY_IMAGE and _runs_pytorch(words, variables):
            yield Conflict(f"{_TITLES_BY_IMAGE[image]} runs the same jobs", stop)


def _runs_pytorch(words: list[str], variables: dict[str, str]) -> bool:
    """Return whether these flags enable PyTorchJobs. An operator that runs only other kinds can stay."""
    if schemes := _flag(words, "enable-scheme"):
        return "pytorchjob" in map(str.lower, schemes)
    workloads = _flag(words, "workloads")
    if not workloads or workloads[-1] == "auto":
        return True
    kinds = (variables.get("WORKLOADS_ENABLE") or workloads[-1]).split(",")
    return bool({"auto", "*", "PyTorchJob"} & {kind.strip().lstrip("-") for kind in kinds})


def _flag(words: list[str], name: str) -> list[str]:
    """Return a flag's values, in every spelling that Go accepts."""
    values = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, equals, value = word.partition("=")
        if flag in (f"-{name}", f"--{name}"):
            values.append(value if equals else following)
    return values


def _value(variable: Manifest, namespace: str) -> str:
    is_namespace = variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath") == "metadata.namespace"
    return namespace if is_namespace else str(variable.get("value", ""))


def _webhooks_in(configuration: Manifest, kind: str, *, trainjobs: bool) -> Iterator[Conflict]:
    name, hooks = (
        configuration["metadata"]["name"],
        [each["name"] for each in configuration.get("webhooks", ())],
    )
    if trainjobs and any(hook.endswith(f".{trainer.GROUP}") for hook in hooks):
        yield Conflict(
            "Kubeflow Trainer's webhook refuses all TrainJobs once its controller stops",
            f"remove it: kubectl delete {kind} {name}",
        )
    if _KUBEFLOW_WEBHOOK in hooks:
        patch = json.dumps({"webhooks": [{"name": _KUBEFLOW_WEBHOOK, "$patch": "delete"}]})
        yield Conflict(
            "Kubeflow's webhook validates jobs, and refuses them all once its operator stops",
            f"remove it: kubectl patch validatingwebhookconfiguration {name} -p '{patch}'",
        )
