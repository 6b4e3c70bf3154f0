"""The operator's manifests, as templates. Both `install` and the Helm chart are generated from them."""

import json
from typing import Any

from torchrelay.dialects.hardening import NO_SIDECAR
from torchrelay.install import rbac
from torchrelay.install.alerts import alert_groups
from torchrelay.install.crds import render_crds
from torchrelay.install.placeholders import ValueTest, When, fill, placeholder
from torchrelay.install.rbac import (
    CLUSTER_WIDE,
    GANG,
    NETWORK_POLICIES,
    SUPERVISED_POLICIES,
    TRAIN_JOBS,
    Permission,
    rules_of,
)
from torchrelay.install.settings import DEFAULT_NAMESPACE, Settings
from torchrelay.model.meta import Manifest

NAME = "torchrelay-operator"
LABELS = {"app.kubernetes.io/name": "torchrelay"}
SELECTOR = LABELS | {"app.kubernetes.io/component": "operator"}
VALUES_ANNOTATION = "torchrelay/values"
"""On the Deployment: its settings, for an upgrade, `doctor` and `uninstall`."""
COORDINATOR_PORT = 23450
_EVICTABLE = {"cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes": "tmp"}
"""The cluster autoscaler otherwise never removes a node that has a pod with an `emptyDir`."""

_METRICS_PORT = 8080
_HEALTH_PORT = 8081
_RBAC = "rbac.authorization.k8s.io"
_HOME = placeholder("namespace")
_WATCHED = placeholder("watchNamespace")
_HOOK_CLEANUP = {"helm.sh/hook-delete-policy": "before-hook-creation,hook-succeeded"}
_SCRATCH = "/run/torchrelay"
"""The one directory that the operator can write to. Mounting it hides nothing in an image."""


def render(settings: Settings, namespace: str) -> list[Manifest]:
    """Return the manifests, in the order to apply them."""
    home = [_default_namespace()] if namespace == DEFAULT_NAMESPACE else []
    objects = [item for items in templates().values() for item in items]
    values = settings.values
    record = json.dumps(values, sort_keys=True, separators=(",", ":"))
    manifests: list[Manifest] = fill(objects, values | {"namespace": namespace, "values": record})
    return home + manifests


def templates() -> dict[str, list[Any]]:
    """Return the templates, by the name of their file in the chart."""
    return {
        "crds": [When(ValueTest("crds"), *render_crds())],
        "rbac": [
            *_account(NAME, rbac.JOB_PERMISSIONS),
            *_grant(f"{NAME}-election", NAME, rbac.OWN_NAMESPACE_PERMISSIONS, _HOME),
            When(
                CLUSTER_WIDE,
                _user_role("view", rbac.VIEWER_PERMISSIONS),
                _user_role("edit", rbac.EDITOR_PERMISSIONS),
            ),
            When(TRAIN_JOBS, *_runtime_readers()),
        ],
        "operator": [_service(), _disruption_budget(), _deployment()],
        "monitoring": [When(ValueTest("monitoring"), _service_monitor(), _alert_rules())],
    }


def uninstall_hook() -> list[Any]:
    """Return the chart's post-delete hook, which removes pods' finalizers.

    It runs once the operator has lost its permissions, so that no finalizer can come back.
    """
    name = "torchrelay-uninstall"
    marks = {"helm.sh/hook": "post-delete", **_HOOK_CLEANUP}
    arguments = ["uninstall", "--finalizers-only", When(~CLUSTER_WIDE, f"--watch-namespace={_WATCHED}")]
    return [*_account(name, rbac.UNINSTALL_PERMISSIONS, annotations=marks), _hook_job(name, marks, arguments)]


def train_jobs_hook() -> list[Any]:
    """Return the chart's hook that installs what TrainJobs lack.

    A template could neither spare Kubeflow's own CRDs, nor hold a runtime beside the CRD that defines it.
    """
    name = "torchrelay-trainjobs"
    marks = {"helm.sh/hook": "pre-install,pre-upgrade", **_HOOK_CLEANUP}
    objects = [
        _object("v1", "ServiceAccount", name, _HOME, annotations=marks),
        *_grant(f"{name}-{_HOME}", name, rbac.TRAIN_JOB_INSTALLER_PERMISSIONS, None, annotations=marks),
        _hook_job(name, marks, ["install", "--trainjobs-only"]),
    ]
    return [When(TRAIN_JOBS, When(ValueTest("crds"), *objects))]


def _hook_job(name: str, marks: dict[str, str], arguments: list[Any]) -> Manifest:
    pod = _pod_spec(name, {"name": arguments[0], "command": ["torchrelay"], "args": arguments})
    job = {
        "activeDeadlineSeconds": 240,
        "template": {"metadata": {"labels": LABELS | NO_SIDECAR}, "spec": pod | {"restartPolicy": "Never"}},
    }
    return _object("batch/v1", "Job", name, _HOME, annotations=marks | {"helm.sh/hook-weight": "1"}) | {
        "spec": job
    }


def coordinator_host(namespace: str) -> str:
    return f"{NAME}.{namespace}.svc"


def restricted(container: Manifest) -> Manifest:
    """Return a pod spec with this one container that meets the `restricted` Pod Security Standard."""
    limits = {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    return {
        "enableServiceLinks": False,
        # The user is the image's. OpenShift assigns its own, and refuses a pod that names another.
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            container | {"securityContext": limits, "terminationMessagePolicy": "FallbackToLogsOnError"}
        ],
    }


def _object(api_version: str, kind: str, name: str, namespace: str | None, **metadata: Any) -> Manifest:
    scope = {"namespace": namespace} if namespace else {}
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": name, **scope, "labels": LABELS, **metadata},
    }


def _default_namespace() -> Manifest:
    labels = LABELS | {"pod-security.kubernetes.io/enforce": "restricted"}
    return _object("v1", "Namespace", DEFAULT_NAMESPACE, None, labels=labels)


def _account(name: str, permissions: tuple[Permission, ...], **metadata: Any) -> list[Any]:
    return [
        _object("v1", "ServiceAccount", name, _HOME, **metadata),
        When(CLUSTER_WIDE, *_grant(name, name, permissions, None, **metadata)),
        When(~CLUSTER_WIDE, *_grant(name, name, permissions, _WATCHED, **metadata)),
    ]


def _grant(
    name: str, account: str, permissions: tuple[Permission, ...], namespace: str | None, **metadata: Any
) -> list[Manifest]:
    kind = "Role" if namespace else "ClusterRole"
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": _HOME}],
    }
    return [
        _object(f"{_RBAC}/v1", kind, name, namespace, **metadata) | {"rules": rules_of(permissions)},
        _object(f"{_RBAC}/v1", f"{kind}Binding", name, namespace, **metadata) | binding,
    ]


def _runtime_readers() -> list[Manifest]:
    """Return a role that lets every user read the cluster's runtimes, which no namespace's role can grant."""
    role, binding = _grant(f"torchrelay-runtimes-{_HOME}", NAME, rbac.RUNTIME_READER_PERMISSIONS, None)
    return [
        role,
        binding | {"subjects": [{"apiGroup": _RBAC, "kind": "Group", "name": "system:authenticated"}]},
    ]


def _user_role(level: str, permissions: tuple[Permission, ...]) -> Manifest:
    """Return a ClusterRole that aggregates into Kubernetes' and Kubeflow's `view` or `edit` roles."""
    labels = LABELS | {
        f"{_RBAC}/aggregate-to-{level}": "true",
        f"rbac.authorization.kubeflow.org/aggregate-to-kubeflow-{level}": "true",
    }
    role = _object(f"{_RBAC}/v1", "ClusterRole", f"torchrelay-{level}", None, labels=labels)
    return role | {"rules": rules_of(permissions)}


def _service() -> Manifest:
    ports = [
        {"name": name, "port": port, "targetPort": name}
        for name, port in (("coordinator", COORDINATOR_PORT), ("metrics", _METRICS_PORT))
    ]
    service = _object("v1", "Service", NAME, _HOME, labels=SELECTOR)
    return service | {"spec": {"selector": SELECTOR, "ports": ports}}


def _disruption_budget() -> Manifest:
    """Return a PodDisruptionBudget that never blocks a drain, even with one replica or none healthy."""
    spec = {
        "selector": {"matchLabels": SELECTOR},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return _object("policy/v1", "PodDisruptionBudget", NAME, _HOME) | {"spec": spec}


def _deployment() -> Manifest:
    apart = {"labelSelector": {"matchLabels": SELECTOR}, "topologyKey": "kubernetes.io/hostname"}
    preference = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]
    }
    pod = _pod_spec(NAME, _operator_container()) | {
        "affinity": {"podAntiAffinity": preference},
        "volumes": [{"name": "tmp", "emptyDir": {"sizeLimit": "16Mi"}}],
    }
    spec = {
        "replicas": placeholder("replicas"),
        "selector": {"matchLabels": SELECTOR},
        # No old replica goes before a new one is ready, so a bad image leaves the old leader at work.
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
        "template": {"metadata": {"labels": SELECTOR | NO_SIDECAR, "annotations": _EVICTABLE}, "spec": pod},
    }
    record = {VALUES_ANNOTATION: placeholder("values")}
    return _object("apps/v1", "Deployment", NAME, _HOME, labels=SELECTOR, annotations=record) | {"spec": spec}


def _operator_container() -> Manifest:
    downward_api = {
        "POD_IP": "status.podIP",
        "POD_NAME": "metadata.name",
        "POD_NAMESPACE": "metadata.namespace",
    }
    ports = {"coordinator": COORDINATOR_PORT, "metrics": _METRICS_PORT, "health": _HEALTH_PORT}
    return {
        "name": "operator",
        "command": ["torchrelay"],
        "args": [
            "operator",
            "--leader-elect",
            f"--leader-election-id={rbac.LEASE}",
            # A name and a key that outlast every replica: running agents know no other.
            f"--advertise={coordinator_host(_HOME)}:{COORDINATOR_PORT}",
            f"--key-secret={rbac.KEY_SECRET}",
            f"--metrics-bind-address=:{_METRICS_PORT}",
            f"--health-probe-bind-address=:{_HEALTH_PORT}",
            "--log-format=json",
            When(~CLUSTER_WIDE, f"--namespace={_WATCHED}"),
            When(GANG, f"--gang-scheduler-name={placeholder('gangSchedulerName')}"),
            When(NETWORK_POLICIES, "--network-policies"),
            When(~SUPERVISED_POLICIES, "--no-supervised-network-policies"),
            When(TRAIN_JOBS, "--trainjobs"),
            placeholder("extraArgs"),
        ],
        "env": [
            {"name": "HOME", "value": _SCRATCH},
            {"name": "TMPDIR", "value": _SCRATCH},
            *(
                {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
                for name, path in downward_api.items()
            ),
        ],
        "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
        "startupProbe": _probe("/healthz", periodSeconds=1, failureThreshold=180),
        "readinessProbe": _probe("/readyz", periodSeconds=2),
        "livenessProbe": _probe("/healthz", periodSeconds=10, failureThreshold=6),
        "volumeMounts": [{"name": "tmp", "mountPath": _SCRATCH}],
    }


def _probe(path: str, **timing: int) -> Manifest:
    return {"httpGet": {"path": path, "port": "health"}, "timeoutSeconds": 5, **timing}


def _pod_spec(account: str, container: Manifest) -> Manifest:
    placement = ("imagePullSecrets", "nodeSelector", "tolerations", "priorityClassName")
    return {
        "serviceAccountName": account,
        **restricted(container | {"image": placeholder("image"), "resources": placeholder("resources")}),
        **{name: placeholder(name) for name in placement},
    }


def _service_monitor() -> Manifest:
    spec = {"selector": {"matchLabels": SELECTOR}, "endpoints": [{"port": "metrics"}]}
    return _object("monitoring.coreos.com/v1", "ServiceMonitor", NAME, _HOME) | {"spec": spec}


def _alert_rules() -> Manifest:
    rules = _object("monitoring.coreos.com/v1", "PrometheusRule", NAME, _HOME)
    return rules | {"spec": {"groups": alert_groups()}}
