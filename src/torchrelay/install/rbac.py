"""All that the operator may do. Its roles, `doctor` and the manual's table follow from here."""

from typing import Any, NamedTuple

from torchrelay.dialects.registry import DIALECTS
from torchrelay.install.template import Condition, When
from torchrelay.model.meta import Manifest

LEASE = "torchrelay"
KEY_SECRET = "torchrelay-operator-key"

CLUSTER_WIDE = ~Condition("watchNamespace")
GANG = Condition("gangSchedulerName")
NETWORK_POLICIES = Condition("networkPolicies")
SUPERVISED_POLICIES = Condition("supervisedNetworkPolicies")
_VOLCANO = Condition("gangSchedulerName", equals="volcano")

_JOB_GROUPS = " ".join(names.GROUP for names in DIALECTS.values())
_OWNS = "get list watch create patch delete"


class Right(NamedTuple):
    """Groups, resources and verbs are words with spaces between."""

    groups: str
    resources: str
    verbs: str
    purpose: str
    name: str = ""
    conditions: tuple[Condition, ...] = ()
    optional: bool = False

    @property
    def rule(self) -> Manifest:
        return {
            "apiGroups": self.groups.split(" "),
            "resources": self.resources.split(),
            **({"resourceNames": [self.name]} if self.name else {}),
            "verbs": self.verbs.split(),
        }


OVER_JOBS = (
    Right(_JOB_GROUPS, "pytorchjobs", "get list watch patch delete", "Jobs, their handshakes and their TTL"),
    Right(_JOB_GROUPS, "pytorchjobs/status", "update", "Their status"),
    Right(_JOB_GROUPS, "pytorchjobs/finalizers", "update", "`blockOwnerDeletion` on their children"),
    Right("", "pods services", _OWNS, "Replicas"),
    Right("apps", "deployments", "get list watch create delete", "TensorBoard"),
    Right("networking.k8s.io", "ingresses", _OWNS, "KubeDL's TensorBoard"),
    Right("autoscaling", "horizontalpodautoscalers", _OWNS, "`elasticPolicy.metrics`"),
    Right("", "events", "create", "Events on jobs"),
    Right("", "secrets", "create", "Each supervised job's token. It reads none"),
    Right(
        "networking.k8s.io",
        "networkpolicies",
        _OWNS,
        "Supervised jobs' policies, unless those are turned off",
        conditions=(SUPERVISED_POLICIES,),
    ),
    Right(
        "networking.k8s.io",
        "networkpolicies",
        _OWNS,
        "All jobs' policies, with `--network-policies`",
        conditions=(NETWORK_POLICIES, ~SUPERVISED_POLICIES),
    ),
    Right("scheduling.volcano.sh", "podgroups", _OWNS, "Only with Volcano", conditions=(_VOLCANO,)),
    Right(
        "scheduling.x-k8s.io",
        "podgroups",
        _OWNS,
        "Only with another gang scheduler",
        conditions=(GANG, ~_VOLCANO),
    ),
    Right(
        "",
        "nodes",
        "list watch patch",
        "Node health, and device faults. Only cluster-wide, and it runs without",
        conditions=(CLUSTER_WIDE,),
        optional=True,
    ),
    Right(
        "coordination.k8s.io",
        "leases",
        "list watch",
        "The kubelets' heartbeats. Only cluster-wide, and it runs without",
        conditions=(CLUSTER_WIDE,),
        optional=True,
    ),
)
"""In the namespaces whose jobs it runs."""

AT_HOME = (
    Right("coordination.k8s.io", "leases", "create", "Election"),
    Right("coordination.k8s.io", "leases", "get update", "Election", name=LEASE),
    Right("", "secrets", "create", "Its TLS key"),
    Right("", "secrets", "get", "Its TLS key", name=KEY_SECRET),
)
"""In its own namespace."""

TO_RELEASE_PODS = (Right("", "pods", "list patch", "Finalizers, after 'helm uninstall'"),)

TO_VIEW = (Right(_JOB_GROUPS, "pytorchjobs pytorchjobs/status pytorchjobs/scale", "get list watch", "Users"),)
TO_EDIT = (
    *TO_VIEW,
    Right(_JOB_GROUPS, "pytorchjobs", "create update patch delete deletecollection", "Users"),
    Right(_JOB_GROUPS, "pytorchjobs/scale", "update patch", "Users"),
)


def rules_of(rights: tuple[Right, ...]) -> list[Any]:
    """As a template."""
    rules = []
    for right in rights:
        rule: object = right.rule
        for condition in reversed(right.conditions):
            rule = When(condition, rule)
        rules.append(rule)
    return rules
