"""Identify the user, and hide other users' jobs as Arena does. This is a convenience, not access control."""

from functools import cached_property

from torchrelay.client.kubernetes.errors import get_optional
from torchrelay.jobspec.arena import ISOLATION_LABEL, USER_LABEL, digest
from torchrelay.kube import Api, ApiError
from torchrelay.kube.resources import CONFIG_MAPS, NAMESPACES, SELF_REVIEWS
from torchrelay.model.meta import Manifest

# Arena has called everyone with a client certificate by this name.
_ANY_CERTIFICATE = "kubecfg:certauth:admin"


class UserIsolation:
    def __init__(self, api: Api, arena_namespace: str) -> None:
        self._api = api
        self._arena_namespace = arena_namespace

    @cached_property
    def me(self) -> str:
        """The user's name by a SelfSubjectReview or, before Kubernetes 1.28, from the kubeconfig."""
        review = {"apiVersion": SELF_REVIEWS.api_version, "kind": "SelfSubjectReview"}
        try:
            return str(
                self._api.request("POST", SELF_REVIEWS.path(), body=review)["status"]["userInfo"]["username"]
            )
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            return self._api.config.user

    def visible(self, jobs: list[Manifest]) -> list[Manifest]:
        """Return the jobs without those that another user submitted to an isolating namespace."""
        isolating = self._isolating({job["metadata"]["namespace"] for job in jobs if _submitter(job)})
        if not isolating:
            return jobs
        aliases = {self.me} | (
            {_ANY_CERTIFICATE} if self._api.config.credentials.current().key_pair else set()
        )
        settings = get_optional(self._api, CONFIG_MAPS.path(self._arena_namespace, "arena-config")) or {}
        if aliases & {name.strip() for name in settings.get("data", {}).get("adminUsers", "").split(",")}:
            return jobs
        mine = {"", *map(digest, aliases)}
        return [
            job for job in jobs if job["metadata"]["namespace"] not in isolating or _submitter(job) in mine
        ]

    def _isolating(self, namespaces: set[str]) -> set[str]:
        """Return the namespaces that isolate users, in at most one request.

        Some users may read only their own.
        """
        found = []
        if len(namespaces) == 1:
            found = [get_optional(self._api, NAMESPACES.path(None, *namespaces))]
        elif namespaces:
            found = (get_optional(self._api, NAMESPACES.path(), labelSelector=ISOLATION_LABEL) or {}).get(
                "items", []
            )
        metadata = [each["metadata"] for each in found if each]
        return {each["name"] for each in metadata if each.get("labels", {}).get(ISOLATION_LABEL) == "true"}


def _submitter(job: Manifest) -> str:
    return str(job["metadata"].get("labels", {}).get(USER_LABEL, ""))
