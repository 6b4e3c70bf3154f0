"""The `top job` and `top node` commands, which show GPU allocation and use in Arena's formats."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timezone

from msgspec.structs import replace

from torchrelay.cli.arguments import add_all_namespaces_flag, add_job_name, add_output_flag, connect
from torchrelay.cli.render import jobs as views
from torchrelay.cli.render import progress as figures
from torchrelay.cli.render.output import NONE, PROGRAM, print_data, print_fields, print_table
from torchrelay.client import Client, ClusterError, JobInfo, NodeInfo, RankUsage
from torchrelay.client.lookup import find_instance
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.units import short_duration

_MODES = ("none", "exclusive", "topology", "share")
_RULE = "-" * 99


def add_job_flags(parser: ArgumentParser) -> None:
    add_job_name(parser, nargs="?")
    add_all_namespaces_flag(parser)
    add_output_flag(parser)
    parser.add_argument("-i", "--instance", metavar="POD", help="only this pod of the job")
    parser.add_argument("-r", "--refresh", action="store_true", help="show the job again every 2 s")


def execute_job(arguments: Namespace) -> None:
    if not arguments.name and (arguments.refresh or arguments.instance):
        raise TorchrelayError("--refresh and --instance are for one job; give its name")
    client = connect(arguments)

    def show() -> None:
        jobs = (
            [client.get(arguments.name)]
            if arguments.name
            else client.list(all_namespaces=arguments.all_namespaces, tensorboards=arguments.output != "wide")
        )
        jobs.sort(key=lambda job: job.requested_gpus, reverse=True)
        if arguments.instance and arguments.output != "wide":
            jobs = [replace(jobs[0], instances=(find_instance(jobs[0], arguments.instance),))]
        if arguments.output != "wide":
            print_data([_job_data(job, arguments.output) for job in jobs], arguments.output)
        elif arguments.name:
            _print_one(jobs[0], arguments.instance)
        else:
            columns = _usage_columns([job.ranks for job in jobs])
            views.print_jobs(
                jobs, with_namespace=arguments.all_namespaces, time_title="AGE", more_columns=columns
            )
            running = [job for job in jobs if job.status == "RUNNING"]
            print(f"\nTotal Allocated/Requested GPUs of Training Jobs: {_share(running)}")

    _show_repeatedly(show, refresh=arguments.refresh)


def _job_data(job: JobInfo, form: str) -> dict[str, object]:
    return views.job_data(job, form) | ({"ranks": ranks} if (ranks := job.ranks) else {})


def _usage_columns(rows: Sequence[Sequence[RankUsage]]) -> dict[str, list[object]]:
    if not any(gpus := [figures.gpus_among(row) for row in rows]):
        return {}
    return {"GPU(Use)": [*map(figures.gpu_use, gpus)], "GPU(Memory)": [*map(figures.gpu_memory, gpus)]}


def _print_one(job: JobInfo, instance: str | None) -> None:
    instances = [find_instance(job, instance)] if instance else job.instances
    views.print_heading(job)
    columns: dict[str, list[object]] = {
        "NAME": [each.name for each in instances],
        "STATUS": [each.status for each in instances],
        "GPU(Request)": [each.gpus for each in instances],
        "NODE": [each.node_ip or NONE for each in instances],
    }
    ranks = [each for each in job.ranks if not instance or each.pod == instances[0].name]
    by_pod, titles = figures.by_pod(ranks), ("GPU(DeviceIndex)", "GPU(DutyCycle)", "GPU_MEMORY(Used/Total)")
    columns |= figures.gpu_columns([by_pod.get(each.name, ()) for each in instances], titles)
    print_table(columns, section="Instances")
    if ranks:
        figures.print_ranks(ranks)
    print(f"\nGPUs:\n  Allocated/Requested GPUs of Job: {_share([job])}")


def _share(jobs: list[JobInfo]) -> str:
    return f"{sum(job.allocated_gpus for job in jobs)}/{sum(job.requested_gpus for job in jobs)}"


def add_node_flags(parser: ArgumentParser) -> None:
    parser.add_argument("words", metavar="NODE", nargs="*", default=[], help="default: all")
    parser.add_argument("-d", "--details", action="store_true", help="add the pods that hold GPUs")
    parser.add_argument(
        "-m",
        "--gpu-mode",
        type=lambda text: next((mode for mode in _MODES if mode[0] == text), text),
        choices=_MODES,
        help="only nodes of this mode; the first letter is enough",
    )
    add_output_flag(parser)
    parser.add_argument("-r", "--refresh", action="store_true", help="show them again every 2 s")
    parser.add_argument("--metric", action="store_true", help="the same as --details")


def execute_node(arguments: Namespace) -> None:
    client = connect(arguments)

    def show() -> None:
        nodes = [node for node in client.nodes(*arguments.words) if arguments.gpu_mode in (None, _mode(node))]
        if arguments.output != "wide":
            return print_data(_data(nodes, _gpus_by_node(client, nodes)), arguments.output)
        if arguments.details or arguments.metric:
            gpus = _gpus_by_node(client, nodes)
            for node in nodes:
                _print_details(node, gpus[node.name])
        else:
            _print_summary(nodes, {} if PROGRAM == "arena" else _gpus_by_node(client, nodes))
            print(_RULE)
        return _print_totals(nodes)

    _show_repeatedly(show, refresh=arguments.refresh)


def _gpus_by_node(client: Client, nodes: list[NodeInfo]) -> dict[str, list[RankUsage]]:
    """Return the readings of the GPUs that supervised jobs use, as far as this user may see those jobs."""
    found: dict[str, list[RankUsage]] = {node.name: [] for node in nodes}
    jobs: list[JobInfo] = []
    for all_namespaces in (True, False):
        with suppress(ClusterError):
            jobs = client.list(all_namespaces=all_namespaces, tensorboards=False)
            break
    for gpu in (each for job in jobs if not job.finished for each in figures.gpus_among(job.ranks)):
        found.get(gpu.node, []).append(gpu)
    return found


def _mode(node: NodeInfo) -> str:
    return "exclusive" if node.total_gpus else "none"


def _device_fault(node: NodeInfo) -> str:
    if node.device_fault is None:
        return "<none>"
    (at, until), now = node.device_fault, datetime.now(timezone.utc)
    ago, left = (short_duration(each.total_seconds()) for each in (now - at, until - now))
    return f"{ago} ago, avoided for {left} more"


def _print_summary(nodes: list[NodeInfo], gpus: dict[str, list[RankUsage]]) -> None:
    columns: dict[str, list[object]] = {
        "NAME": [node.name for node in nodes],
        "IPADDRESS": [node.ip for node in nodes],
        "ROLE": [node.role for node in nodes],
        "STATUS": [node.status for node in nodes],
        "GPU(Total)": [node.total_gpus for node in nodes],
        "GPU(Allocated)": [node.allocated_gpus for node in nodes],
    }
    columns |= _usage_columns([gpus.get(node.name, ()) for node in nodes])
    if len(set(map(_mode, nodes))) > 1:
        columns["GPU(Mode)"] = [_mode(node) for node in nodes]
    if any(node.unhealthy_gpus for node in nodes):
        columns["UNHEALTHY"] = [node.unhealthy_gpus for node in nodes]
    if any(node.device_fault for node in nodes):
        columns["DEVICE FAULT"] = [_device_fault(node) for node in nodes]
    print_table(columns)


def _print_details(node: NodeInfo, gpus: list[RankUsage]) -> None:
    print_fields(
        {"Name": node.name, "Status": node.status, "Role": node.role, "Type": _type(node), "Address": node.ip}
        | ({"DeviceFault": _device_fault(node)} if node.device_fault else {})
    )
    if node.total_gpus:
        columns: dict[str, list[object]] = {
            "NAMESPACE": [pod.namespace for pod in node.users],
            "NAME": [pod.name for pod in node.users],
            "STATUS": [pod.status for pod in node.users],
            "GPU(Requested)": [pod.gpus for pod in node.users],
        }
        print_table(columns, section="Instances")
        if gpus:
            columns = {"POD": [each.pod for each in gpus], "RANK": [each.rank for each in gpus]}
            columns |= figures.gpu_columns([[each] for each in gpus])
            print_table(columns, section="GPUs")
        print(f"\nGPU Summary:\n  Total GPUs:     {node.total_gpus}\n  Allocated GPUs: {node.allocated_gpus}")
        print(f"  Unhealthy GPUs: {node.unhealthy_gpus}\n  GPU usage:      {figures.gpu_use(gpus)}")
    print(_RULE)


def _print_totals(nodes: list[NodeInfo]) -> None:
    total = sum(node.total_gpus for node in nodes)
    scope = " of nodes which own resource nvidia.com/gpu" if set(map(_mode, nodes)) == {"exclusive"} else ""
    counts = {"Allocated": sum(node.allocated_gpus for node in nodes)}
    if unhealthy := sum(node.unhealthy_gpus for node in nodes):
        counts["Unhealthy"] = unhealthy
    for title, count in counts.items():
        print(f"{title}/Total GPUs{scope} In Cluster:\n{count}/{total} ({count / (total or 1):.1%})")


def _type(node: NodeInfo) -> str:
    return "GPUExclusive" if node.total_gpus else "Normal"


def _data(nodes: list[NodeInfo], gpus: dict[str, list[RankUsage]]) -> dict[str, list[dict[str, object]]]:
    return {
        "normalNodes": [_node_data(node, []) for node in nodes if not node.total_gpus],
        "gpuExclusiveNodes": [_node_data(node, gpus[node.name]) for node in nodes if node.total_gpus],
        "gpuShareNodes": [],
        "gpuTopologyNodes": [],
    }


def _node_data(node: NodeInfo, gpus: list[RankUsage]) -> dict[str, object]:
    data: dict[str, object] = {
        "name": node.name,
        "description": "",
        "ip": node.ip,
        "status": node.status,
        "role": node.role,
        "type": _type(node),
    }
    if fault := node.device_fault:
        data["deviceFault"] = {"at": fault.at.isoformat(), "avoidUntil": fault.avoid_until.isoformat()}
    if node.total_gpus:
        data |= {
            "totalGPUs": node.total_gpus,
            "allocatedGPUs": node.allocated_gpus,
            "unhealthyGPUs": node.unhealthy_gpus,
            "gpuMetrics": [
                {"id": str(each.gpu_index), "podNames": [each.pod], **figures.gpu_metrics(each)}
                for each in gpus
            ],
            "instances": [
                {"name": pod.name, "namespace": pod.namespace, "status": pod.status, "requestGPUs": pod.gpus}
                for pod in node.users
            ],
        }
    return data


def _show_repeatedly(show: Callable[[], None], *, refresh: bool) -> None:
    """Call `show` once or, with `refresh`, every two seconds until Ctrl-C."""
    show()
    while refresh:
        print(flush=True)
        time.sleep(2)
        show()
