"""The operator's RBAC permissions. Its roles, `doctor` and the manual's table are generated from them."""

from typing import Any, NamedTuple

from torchrelay.dialects import trainer
from torchrelay.dialects.registry import PYTORCHJOB_DIALECTS
from torchrelay.install.placeholders import ValueTest, When
from torchrelay.install.train_jobs import CRD_NAMES
from torchrelay.model.meta import Manifest

LEASE = "torchrelay"
KEY_SECRET = "torchrelay-operator-key"

CLUSTER_WIDE = ~ValueTest("watchNamespace")
GANG = ValueTest("gangSchedulerName")
NETWORK_POLICIES = ValueTest("networkPolicies")
SUPERVISED_POLICIES = ValueTest("supervisedNetworkPolicies")
TRAIN_JOBS = ValueTest("trainjobs")
_VOLCANO = ValueTest("gangSchedulerName", equals="volcano")

_JOB_GROUPS = " ".join(names.GROUP for names in PYTORCHJOB_DIALECTS)
_OWNS = "get list watch create patch delete"


class Permission(NamedTuple):
    """An RBAC rule and its purpose. `groups`, `resources` and `verbs` are space-separated lists."""

    groups: str
    resources: str
    verbs: str
    purpose: str
    name: str = ""
    conditions: tuple[ValueTest, ...] = ()
    optional: bool = False

    @property
    def rule(self) -> Manifest:
        return {
            "apiGroups": self.groups.split(" "),
            "resources": self.resources.split(),
            **({"resourceNames": [self.name]} if self.name else {}),
            "verbs": self.verbs.split(),
        }


JOB_PERMISSIONS = (
    Permission(
        _JOB_GROUPS, "pytorchjobs", "get list watch patch delete", "Jobs, their handshakes and their TTL"
    ),
    Permission(_JOB_GROUPS, "pytorchjobs/status", "update", "Their status"),
    Permission(_JOB_GROUPS, "pytorchjobs/finalizers", "update", "`blockOwnerDeletion` on their children"),
    Permission("", "pods services", _OWNS, "Replicas"),
    Permission("apps", "deployments", "get list watch create delete", "TensorBoard"),
    Permission("networking.k8s.io", "ingresses", _OWNS, "KubeDL's TensorBoard"),
    Permission("autoscaling", "horizontalpodautoscalers", _OWNS, "`elasticPolicy.metrics`"),
    Permission("", "events", "create", "Events on jobs"),
    Permission("", "secrets", "create", "Each supervised job's token. It reads none"),
    Permission(
        "networking.k8s.io",
        "networkpolicies",
        _OWNS,
        "Supervised jobs' policies, unless those are turned off",
        conditions=(SUPERVISED_POLICIES,),
    ),
    Permission(
        "networking.k8s.io",
        "networkpolicies",
        _OWNS,
        "All jobs' policies, with `--network-policies`",
        conditions=(NETWORK_POLICIES, ~SUPERVISED_POLICIES),
    ),
    *(
        Permission(group, resources, verbs, f"With `--trainjobs`: {purpose}", conditions=(TRAIN_JOBS,))
        for group, resources, verbs, purpose in (
            (trainer.GROUP, "trainjobs", "get list watch", "the jobs"),
            (trainer.GROUP, "trainjobs/status", "patch", "their status"),
            (trainer.GROUP, "trainjobs/finalizers", "update", "`blockOwnerDeletion` on their children"),
            (trainer.GROUP, "trainingruntimes", "get", "their runtimes"),
            ("kubeflow.org", "pytorchjobs", "create", "the PyTorchJob that holds each one's state"),
            ("", "persistentvolumeclaims", "get create", "`volumeClaimPolicies`"),
            ("jobset.x-k8s.io", "jobsets", "get", "leaving alone what Kubeflow's controller has started"),
        )
    ),
    Permission("scheduling.volcano.sh", "podgroups", _OWNS, "Only with Volcano", conditions=(_VOLCANO,)),
    Permission(
        "scheduling.x-k8s.io",
        "podgroups",
        _OWNS,
        "Only with another gang scheduler",
        conditions=(GANG, ~_VOLCANO),
    ),
    Permission(
        "",
        "nodes",
        "list watch patch",
        "Node health, and device faults. Only cluster-wide, and it runs without",
        conditions=(CLUSTER_WIDE,),
        optional=True,
    ),
    Permission(
        "coordination.k8s.io",
        "leases",
        "list watch",
        "The kubelets' heartbeats. Only cluster-wide, and it runs without",
        conditions=(CLUSTER_WIDE,),
        optional=True,
    ),
)
"""What the operator needs in the namespaces whose jobs it runs."""

OWN_NAMESPACE_PERMISSIONS = (
    Permission("coordination.k8s.io", "leases", "create", "Election"),
    Permission("coordination.k8s.io", "leases", "get update", "Election", name=LEASE),
    Permission("", "secrets", "create", "Its TLS key"),
    Permission("", "secrets", "get", "Its TLS key", name=KEY_SECRET),
)

UNINSTALL_PERMISSIONS = (Permission("", "pods", "list patch", "Finalizers, after 'helm uninstall'"),)

RUNTIME_READER_PERMISSIONS = (
    Permission(trainer.GROUP, "clustertrainingruntimes", "get list", "The operator, the SDK and `apply`"),
)
TRAIN_JOB_INSTALLER_PERMISSIONS = (
    *(
        Permission(
            "apiextensions.k8s.io", "customresourcedefinitions", "get list watch create patch", "CRDs", name
        )
        for name in CRD_NAMES
    ),
    Permission(
        trainer.GROUP, "clustertrainingruntimes", "get create patch", "The stock one", "torch-distributed"
    ),
)
"""What the chart's hook needs for `install --trainjobs-only`."""

VIEWER_PERMISSIONS = (
    Permission(_JOB_GROUPS, "pytorchjobs pytorchjobs/status pytorchjobs/scale", "get list watch", "Users"),
    Permission(
        trainer.GROUP,
        "trainjobs trainjobs/status trainingruntimes",
        "get list watch",
        "Users",
        conditions=(TRAIN_JOBS,),
    ),
)
EDITOR_PERMISSIONS = (
    *VIEWER_PERMISSIONS,
    Permission(_JOB_GROUPS, "pytorchjobs", "create update patch delete deletecollection", "Users"),
    Permission(_JOB_GROUPS, "pytorchjobs/scale", "update patch", "Users"),
    Permission(
        trainer.GROUP,
        "trainjobs trainingruntimes",
        "create update patch delete deletecollection",
        "Users",
        conditions=(TRAIN_JOBS,),
    ),
)


def rules_of(permissions: tuple[Permission, ...]) -> list[Any]:
    """Return a role's `rules`, as a template."""
    rules = []
    for permission in permissions:
        rule: object = permission.rule
        for condition in reversed(permission.conditions):
            rule = When(condition, rule)
        rules.append(rule)
    return rules
