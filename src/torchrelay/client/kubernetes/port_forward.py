"""Port-forward a job's TensorBoard to this machine's loopback, with the user's own credentials."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import closing, suppress

from torchrelay.client.info import FORWARDED_TENSORBOARD, TENSORBOARD_PORT, JobInfo
from torchrelay.dialects.registry import outline
from torchrelay.kube import Api, ApiError, KubeError
from torchrelay.kube.async_client import AsyncApi
from torchrelay.kube.port_forward import forward
from torchrelay.kube.resources import PODS, SERVICES
from torchrelay.model.errors import NotFound, TorchrelayError
from torchrelay.model.job import Job
from torchrelay.model.meta import as_selector
from torchrelay.model.pod import RUNNING, Pod

_LOOPBACK = "127.0.0.1"


def serve_tensorboard(
    api: Api, info: JobInfo, port: int | None, on_ready: Callable[[str], None], notify: Callable[[str], None]
) -> None:
    """Serve until interrupted. With no `port`, take TensorBoard's own, or any if that is in use."""
    job, url_path = outline(info.manifest), info.tensorboard.removeprefix(FORWARDED_TENSORBOARD)
    path = _forwarding_path(api, job)
    reported: set[str] = set()

    async def carry(
        connections: AsyncApi, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        nonlocal path
        with closing(writer), suppress(asyncio.CancelledError):
            try:
                try:
                    await forward(connections, path, TENSORBOARD_PORT, reader, writer)
                except ApiError:  # The pod may have been replaced.
                    path = await asyncio.to_thread(_forwarding_path, api, job)
                    await forward(connections, path, TENSORBOARD_PORT, reader, writer)
            except (KubeError, NotFound) as error:
                if str(error) not in reported:
                    reported.add(str(error))
                    notify(f"TensorBoard did not answer: {error}")

    async def serve(listener: socket.socket) -> None:
        async with AsyncApi(api.config) as connections:
            await asyncio.start_server(lambda *streams: carry(connections, *streams), sock=listener)
            on_ready(f"http://localhost:{listener.getsockname()[1]}{url_path}")
            await asyncio.Event().wait()

    with _listen(port) as listener:
        asyncio.run(serve(listener))


def _forwarding_path(api: Api, job: Job) -> str:
    try:
        selector = api.request("GET", SERVICES.path(job.namespace, job.tensorboard_name))["spec"]["selector"]
    except ApiError as error:
        if error.status != 404:
            raise
        fix = "see 'why', or try again once the job runs" if job.logdir else "start it with --tensorboard"
        raise NotFound(f"job {job.name} has no TensorBoard; {fix}") from None
    listed = api.items(PODS.path(job.namespace), params={"labelSelector": as_selector(selector)}, shape=Pod)
    pods = [pod for pod in listed if not pod.metadata.deleting]
    for pod in pods:
        if pod.phase == RUNNING:
            return PODS.path(job.namespace, pod.name, "portforward")
    problem = next((f" ({message})" for pod in pods for _, message in pod.problems()), "")
    raise NotFound(f"the TensorBoard of job {job.name} is not running yet{problem}; try again once it is")


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, TENSORBOARD_PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return socket.create_server((_LOOPBACK, 0))
        raise TorchrelayError(f"cannot listen on port {port} ({error}); choose another --port") from None
