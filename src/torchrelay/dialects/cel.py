"""The CRDs' CEL validation rules, with which the API server refuses a job whose fields disagree.

They are no stricter than the dialects' own checks, which also cover templates and annotations.
"""

from collections.abc import Sequence

from torchrelay.dialects.base import ROLES_FIELD
from torchrelay.dialects.kubeflow import OUR_MANAGER
from torchrelay.dialects.schema import POLICY_FIELDS
from torchrelay.model.job import MASTER, WORKER, replica_name
from torchrelay.model.meta import Manifest
from torchrelay.model.validation import MAX_LABEL_LENGTH

MAX_ROLES = 8
"""A bound above any real job's. The API server estimates a rule's cost from the largest possible input."""

_LONGEST_NAME = MAX_LABEL_LENGTH - len(replica_name("", WORKER, 0))
_ROLES = f"JOB.{ROLES_FIELD}"
_ELASTIC = "JOB.spec.elasticPolicy"
_NPROC = "JOB.spec.nprocPerNode"


def kubeflow_rules() -> list[Manifest]:
    """Return the rules of `kubeflow.org/v1`."""
    return [
        *common_rules((MASTER, WORKER)),
        *_rules(
            f"{_ROLES}.all(role, role in ['{MASTER}', '{WORKER}'])",
            ROLES_FIELD,
            f"write the roles exactly as {MASTER} and {WORKER}; a queue does not count the pods of any other",
        ),
        # Not by its type: the other rules could then not read the number that a stored job has.
        *_rules(
            f"!has({_NPROC}) || type({_NPROC}) == string",
            "spec.nprocPerNode",
            "must be a string; put it in quotes",
        ),
        *(
            rule
            for field in POLICY_FIELDS
            for rule in _rules(
                f"!has(JOB.spec.{field}) || !has(JOB.spec.runPolicy) || !has(JOB.spec.runPolicy.{field}) "
                f"|| JOB.spec.{field} == JOB.spec.runPolicy.{field}",
                f"spec.{field}",
                f"differs from spec.runPolicy.{field}; keep one",
            )
        ),
        *_rules(
            f"!has({_NPROC}) || (type({_NPROC}) == int ? {_NPROC} >= 1 && {_NPROC} <= 9999 "
            f": {_NPROC}.matches('^(auto|cpu|gpu|[1-9][0-9]{{0,3}})$'))",
            "spec.nprocPerNode",
            "use a number from 1 to 9999, auto, cpu or gpu",
        ),
        *_rules(
            f"!has({_NPROC}) || !has({_ELASTIC}) || !has({_ELASTIC}.nProcPerNode)",
            "spec.elasticPolicy.nProcPerNode",
            "excludes spec.nprocPerNode; keep only that one",
        ),
        *_rules(
            f"!has({_ELASTIC}) || {_ROLES}.exists(role, {_is_one_of([WORKER])})",
            "spec.elasticPolicy",
            "needs a Worker role; add one, or remove the policy",
        ),
        *_rules(
            f"!has({_ELASTIC}) || !has({_ELASTIC}.minReplicas) || !has({_ELASTIC}.maxReplicas) "
            f"|| {_ELASTIC}.minReplicas <= {_ELASTIC}.maxReplicas",
            "spec.elasticPolicy.minReplicas",
            "is above maxReplicas; lower it",
        ),
        _size_rule(),
        _manager_rule(),
        queue_rule("spec.runPolicy.schedulingPolicy.queue"),
    ]


def common_rules(roles: Sequence[str]) -> list[Manifest]:
    """Return the rules on a job's name and roles, which every dialect has."""
    singles = [role for role in roles if role != WORKER]
    once_each = " && ".join(f"size({_ROLES}.filter(role, {_is_one_of([role])})) <= 1" for role in roles)
    return [
        *_rules(
            f"JOB.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$') "
            f"&& size(JOB.metadata.name) <= {_LONGEST_NAME}",
            "metadata.name",
            f"starts the names of the job's pods and services; use at most {_LONGEST_NAME} lower-case "
            "letters, digits and '-', with a letter first",
        ),
        *_rules(
            f"{_ROLES}.all(role, {_is_one_of(roles)}) && {once_each}",
            ROLES_FIELD,
            f"has an unknown or repeated role; use {', '.join(roles)}, each at most once",
        ),
        *_rules(
            f"{_ROLES}.exists(role, {_is_one_of([MASTER, WORKER])})",
            ROLES_FIELD,
            "has no role that trains; add a Master, a Worker or both",
        ),
        *_rules(
            f"{_ROLES}.all(role, !{_is_one_of(singles)} || !has({_ROLES}[role].replicas) "
            f"|| {_ROLES}[role].replicas == 1)",
            ROLES_FIELD,
            f"a job has one {' and one '.join(singles)} at most; use 'replicas: 1', and add Workers",
        ),
    ]


def _rules(condition: str, field: str, problem: str) -> list[Manifest]:
    """Return the rules that require `condition` of JOB, unless it is a stored job that broke it already.

    So what another operator let in can still be edited, given a status and deleted. One rule cannot do for
    creations and updates, as the server finds no bound on the cost of reading an optional `oldSelf`.
    """
    new, old = condition.replace("JOB", "self"), condition.replace("JOB", "oldSelf")
    refusal = {"message": problem, "fieldPath": f".{field}"}
    return [
        {"rule": f"oldSelf.hasValue() || ({new})", "optionalOldSelf": True, **refusal},
        _on_update(f"({new}) || !({old})", **refusal),
    ]


def _on_update(rule: str, **refusal: str) -> Manifest:
    """Return a rule for updates.

    It passes if a lax CRD stored the job with no roles, which it cannot read.
    """
    return {"rule": f"!({_has('oldSelf', ROLES_FIELD)}) || {rule}", **refusal}


def _is_one_of(roles: Sequence[str]) -> str:
    return f"role.matches('^(?i:{'|'.join(roles)})$')"


def _has(job: str, field: str) -> str:
    parts = field.split(".")
    return " && ".join(f"has({job}.{'.'.join(parts[:depth])})" for depth in range(1, len(parts) + 1))


def _size_rule() -> Manifest:
    """Return the rule that keeps Workers within the elastic range.

    Only changes are checked, as by `kubectl scale`, since Kubeflow stores jobs that are out of range.
    """
    new, old = (f"{job}.{ROLES_FIELD}['Worker'].replicas" for job in ("self", "oldSelf"))
    policy = "self.spec.elasticPolicy"

    def bound(own: str, other: str) -> str:
        return f"(has({policy}.{own}) ? {policy}.{own} : has({policy}.{other}) ? {policy}.{other} : {new})"

    return _on_update(
        f"!has({policy}) || !('Worker' in self.{ROLES_FIELD} && has({new})) "
        f"|| ('Worker' in oldSelf.{ROLES_FIELD} && has({old}) && {new} == {old}) "
        f"|| ({new} >= {bound('minReplicas', 'maxReplicas')} "
        f"&& {new} <= {bound('maxReplicas', 'minReplicas')})",
        message="the Worker's replicas must be from elasticPolicy.minReplicas to maxReplicas",
    )


def _manager_rule() -> Manifest:
    field = "spec.runPolicy.managedBy"
    new, old = (f"({_has(job, field)} ? {job}.{field} : '{OUR_MANAGER}')" for job in ("self", "oldSelf"))
    return _on_update(f"{new} == {old}", message=f"{field} cannot be changed; create a new job")


def queue_rule(field: str) -> Manifest:
    """Return the rule that makes a queue's name immutable once it is set."""
    return _on_update(
        f"!({_has('oldSelf', field)}) || ({_has('self', field)} && self.{field} == oldSelf.{field})",
        message=f"{field} cannot be changed once it is set; create a new job",
    )
