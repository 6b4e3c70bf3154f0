"""Whether the objects that a job's flags name exist. No Secret's data is ever asked for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchrelay.jobspec.options import read_output
from torchrelay.kube import Api, ApiError, Resource
from torchrelay.kube.resources import SECRETS

if TYPE_CHECKING:
    from torchrelay.jobspec.options import JobOptions

_CLAIMS = Resource("v1", "persistentvolumeclaims")
_SERVICE_ACCOUNTS = Resource("v1", "serviceaccounts")
_ONLY_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"


def missing(
    api: Api, namespace: str, arguments: "JobOptions", *, with_data: bool
) -> Iterator[tuple[str, str]]:
    """Each flag with what it lacks. What the user may not look at is taken to be there."""
    named = [
        *(
            ("--env-from-secret", "Secret", SECRETS, each.partition(":")[0])
            for each in arguments.env_from_secret
        ),
        *(("--secret", "Secret", SECRETS, name) for name, _ in arguments.secret),
        ("--service-account", "service account", _SERVICE_ACCOUNTS, arguments.service_account),
        ("--output", "claim", _CLAIMS, read_output(arguments.output).claim),
        *(("--data", "claim", _CLAIMS, name) for name, _ in arguments.data if with_data),
    ]
    for flag, kind, resource, name in dict.fromkeys(each for each in named if each[-1]):
        try:
            api.request("GET", resource.path(namespace, name), accept=_ONLY_METADATA)
        except ApiError as error:
            if error.status == 404:
                yield flag, f"there is no {kind} {name!r} in namespace {namespace}"
            elif error.status != 403:
                raise
