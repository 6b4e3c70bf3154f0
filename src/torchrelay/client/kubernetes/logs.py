"""Read a container's log on a cluster, and follow it across the container's restarts."""

import time
from collections.abc import Iterator
from datetime import datetime, timezone

import msgspec
from msgspec.structs import replace

from torchrelay.client.backend import LogOptions
from torchrelay.kube import Api, ApiError
from torchrelay.kube.resources import PODS
from torchrelay.model.pod import Pod, restarts_in_place

_STATUS_LAG_SECONDS = 15
"""If a container still reads as running this long after its stream ended, the stream broke."""


def read_log(api: Api, pod: Pod, container: str, options: LogOptions) -> Iterator[bytes]:
    while True:
        path = PODS.path(pod.metadata.namespace, pod.name, "log")
        yield from api.stream(
            path, params=_params(container, options), timeout=None if options.follow else 120
        )
        ended_at = datetime.now(timezone.utc)
        later = _wait_for_more_output(api, pod, container) if options.follow else None
        if later is None:
            return
        restarted = _restarts(later, container) > _restarts(pod, container)
        pod, options = later, replace(options, tail=None, since=None if restarted else ended_at)


def _params(container: str, options: LogOptions) -> dict[str, str]:
    params = {"container": container, "follow": str(options.follow), "timestamps": str(options.timestamps)}
    if options.tail is not None:
        params["tailLines"] = str(options.tail)
    if options.since:
        params["sinceTime"] = options.since.astimezone(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
    return params


def _wait_for_more_output(api: Api, pod: Pod, container: str) -> Pod | None:
    """Wait until the container runs again and return its pod, or None if it never will."""
    waited, pause = 0.0, 0.1
    while (now := _read_again(api, pod)) and (status := now.container(container)):
        if status.restart_count > _restarts(pod, container):
            return now
        ending, is_init = status.state.terminated, status in now.status.init_container_statuses
        stays_ended = ending and not restarts_in_place(
            now.spec.restart_policy, ending.exit_code, init=is_init
        )
        if stays_ended or now.ended or now.metadata.deleting:
            return None
        if status.state.running and waited > _STATUS_LAG_SECONDS:
            return now
        time.sleep(pause)
        waited, pause = waited + pause, min(pause * 1.5, 2)
    return None


def _read_again(api: Api, pod: Pod) -> Pod | None:
    try:
        now = msgspec.convert(api.request("GET", PODS.path(pod.metadata.namespace, pod.name)), Pod)
    except ApiError as error:
        if error.status == 404:
            return None
        raise
    return now if now.metadata.uid == pod.metadata.uid else None


def _restarts(pod: Pod, container: str) -> int:
    status = pod.container(container)
    return status.restart_count if status else 0
