"""Every decision about a job, as pure functions: no I/O and no clock."""

from torchrelay.plan.planner import abort, plan, plan_invalid, plan_refused
from torchrelay.plan.types import (
    CLUSTER,
    Action,
    CreateCredential,
    CreatePod,
    CreateService,
    CreateTensorBoard,
    CreateTensorBoardService,
    DeleteJob,
    DeletePod,
    DeleteService,
    DeleteTensorBoard,
    Endpoint,
    Observed,
    Plan,
    Site,
    StopPod,
)

__all__ = [
    "CLUSTER",
    "Action",
    "CreateCredential",
    "CreatePod",
    "CreateService",
    "CreateTensorBoard",
    "CreateTensorBoardService",
    "DeleteJob",
    "DeletePod",
    "DeleteService",
    "DeleteTensorBoard",
    "Endpoint",
    "Observed",
    "Plan",
    "Site",
    "StopPod",
    "abort",
    "plan",
    "plan_invalid",
    "plan_refused",
]
