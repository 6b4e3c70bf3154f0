"""The administrator's commands: `install`, `uninstall` and `doctor`."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path

from torchrelay.cli.arguments import connect_to_cluster, duration, positive_number
from torchrelay.cli.render.output import print_documents, print_message
from torchrelay.client.kubernetes.errors import translated_errors
from torchrelay.dialects.trainer.runtimes import TORCH_DISTRIBUTED
from torchrelay.dialects.yaml import MAX_BYTES, read_documents
from torchrelay.install.conflicts import find_conflicts
from torchrelay.install.crds import render_crds
from torchrelay.install.doctor import FAIL, run_checks
from torchrelay.install.lifecycle import (
    at_most_one,
    install,
    install_crds,
    install_train_jobs,
    installations,
    installed_in,
    release_pods,
    uninstall,
    wait_for_rollout,
)
from torchrelay.install.manifests import render
from torchrelay.install.settings import DEFAULT_NAMESPACE, Settings
from torchrelay.install.train_jobs import render_train_job_crds
from torchrelay.kube import Api
from torchrelay.model.errors import InvalidJob, TorchrelayError
from torchrelay.model.meta import Manifest
from torchrelay.model.safe_text import printable
from torchrelay.model.validation import check_dns_label

_VALUES_BY_FLAG = {
    "image": "image",
    "watch_namespace": "watchNamespace",
    "replicas": "replicas",
    "gang_scheduler_name": "gangSchedulerName",
    "network_policies": "networkPolicies",
    "supervised_network_policies": "supervisedNetworkPolicies",
    "monitoring": "monitoring",
    "trainjobs": "trainjobs",
    "crds": "crds",
}
_NO_IMAGE = "the operator needs an image; build the Dockerfile and give --image, or add --crds-only"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--crds-only", action="store_true", help="install the CRDs and nothing else")
    parser.add_argument(
        "--trainjobs-only", action="store_true", help="install only what TrainJobs lack: CRDs, and a runtime"
    )
    parser.add_argument("--print", action="store_true", help="print the objects; needs no cluster")
    parser.add_argument(
        "--ignore-rivals", action="store_true", help="install even if another operator runs the jobs"
    )
    parser.add_argument(
        "--timeout",
        type=duration,
        default=180,
        help="how long to wait for the rollout, or 0s not to (default: 3m)",
    )
    group = parser.add_argument_group(
        "settings",
        "An upgrade keeps the settings that you omit. The operator goes in --namespace,\n"
        "or else in --watch-namespace, or else in torchrelay-system.",
    )
    group.add_argument("--image", help="the operator's image, built from the Dockerfile")
    group.add_argument("--watch-namespace", metavar="NAME", help="watch one namespace (default, or '': all)")
    group.add_argument("--replicas", metavar="N", type=positive_number, help="default: 2")
    group.add_argument("--gang-scheduler-name", metavar="NAME", help="volcano, or one of scheduler-plugins")
    group.add_argument(
        "--network-policies", action=BooleanOptionalAction, help="give unsupervised jobs a NetworkPolicy too"
    )
    group.add_argument(
        "--supervised-network-policies",
        action=BooleanOptionalAction,
        help="give each supervised job a NetworkPolicy (default: yes)",
    )
    group.add_argument(
        "--monitoring", action=BooleanOptionalAction, help="add a ServiceMonitor and a PrometheusRule"
    )
    group.add_argument("--trainjobs", action=BooleanOptionalAction, help="run Kubeflow's TrainJobs too")
    group.add_argument("--crds", action=BooleanOptionalAction, help="install the CRDs too (default: yes)")
    group.add_argument("--values", metavar="FILE", type=Path, help="any of the Helm chart's values")


def execute(arguments: Namespace) -> None:
    values = _read_values(arguments.values) if arguments.values else {}
    for flag, name in _VALUES_BY_FLAG.items():
        if getattr(arguments, flag) is not None:
            values[name] = getattr(arguments, flag)
    if arguments.crds_only or arguments.trainjobs_only:
        trainjobs = values.pop("trainjobs", False) or arguments.trainjobs_only
        if values:
            flag = "--crds-only" if arguments.crds_only else "--trainjobs-only"
            raise TorchrelayError(
                f"{flag} installs no operator, so it takes no settings; drop one or the other"
            )
        _install_crds(arguments, trainjobs=trainjobs)
        return

    settings = Settings().changed(values)
    namespace = arguments.namespace or settings.watch_namespace or DEFAULT_NAMESPACE
    check_dns_label("--namespace", namespace)
    if arguments.print:
        if not settings.image:
            raise TorchrelayError(_NO_IMAGE)
        print_documents(render(settings, namespace))
        return
    if not (values or arguments.namespace):
        raise TorchrelayError(_NO_IMAGE)
    with translated_errors():
        _install(connect_to_cluster(arguments).api, namespace, values, arguments)


def _install_crds(arguments: Namespace, *, trainjobs: bool) -> None:
    if arguments.print:
        for_train_jobs = [*render_train_job_crds(), TORCH_DISTRIBUTED] if trainjobs else []
        print_documents([*(render_crds() if arguments.crds_only else ()), *for_train_jobs])
        return
    api = connect_to_cluster(arguments).api
    with translated_errors():
        for name in install_crds(api) if arguments.crds_only else ():
            print(f"customresourcedefinition.apiextensions.k8s.io/{name} applied")
        for line in install_train_jobs(api) if trainjobs else ():
            print(line)


def _install(api: Api, namespace: str, values: Manifest, arguments: Namespace) -> None:
    if previous := installed_in(api, namespace):
        previous.check_not_helm_managed("upgrade")
    settings = (previous.settings if previous else Settings()).changed(values)
    if not settings.image:
        raise TorchrelayError(_NO_IMAGE)
    conflicts = (
        []
        if arguments.ignore_rivals
        else find_conflicts(api, namespace, settings.watch_namespace, trainjobs=settings.trainjobs)
    )
    if conflicts:
        raise TorchrelayError("; ".join(conflicts[0]))
    if conflicts is None:
        print_message("you may not look for other operators of the same jobs; make sure that none runs")
    for line in install(api, settings, namespace, previous):
        print(line, flush=True)
    if arguments.timeout:
        wait_for_rollout(api, namespace, arguments.timeout)
        print(f"The operator is ready in {namespace}, for {settings.watch_namespace or 'all namespaces'}.")


def _read_values(file: Path) -> Manifest:
    try:
        with file.open("rb") as stream:
            documents = [each for each in read_documents(stream.read(MAX_BYTES + 1)) if each is not None]
    except OSError as error:
        raise TorchrelayError(f"{file}: cannot be read ({error.strerror}); give a file of values") from None
    except InvalidJob as error:
        raise error.found_in(str(file)) from None
    if len(documents) > 1 or not all(isinstance(each, dict) for each in documents):
        raise TorchrelayError(
            f"{file}: is not one mapping; write 'name: value' lines, as in the chart's values"
        )
    return documents[0] if documents else {}


def add_uninstall_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--finalizers-only",
        action="store_true",
        help="only remove the operator's finalizer from pods, if it was stopped in another way",
    )
    parser.add_argument(
        "--watch-namespace", metavar="NAME", help="limit --finalizers-only to this namespace (default: all)"
    )


def execute_uninstall(arguments: Namespace) -> None:
    if arguments.watch_namespace and not arguments.finalizers_only:
        raise TorchrelayError(
            "--watch-namespace is for --finalizers-only; name the operator's with --namespace"
        )
    cluster, namespace = connect_to_cluster(arguments), arguments.namespace
    with translated_errors():
        if arguments.finalizers_only:
            for line in release_pods(cluster.api, arguments.watch_namespace or namespace or None):
                print(line, flush=True)
            return
        if namespace:
            found = installed_in(cluster.api, namespace)
        else:
            found = at_most_one(installations(cluster.api, cluster.default_namespace))
        if found is None:
            raise TorchrelayError(
                f"no operator is installed{f' in {namespace}' if namespace else ''}; "
                "to release the pods of one that ran in another way, add --finalizers-only"
            )
        found.check_not_helm_managed("uninstall")
        for line in uninstall(cluster.api, found):
            print(line, flush=True)
    print("The jobs, their pods, the CRDs and the operator's key are kept.")


def add_doctor_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=duration,
        default=120,
        help="how long to wait for a leader and for the test pod (default: 2m)",
    )
    parser.add_argument(
        "--trainjobs", action="store_true", help="look for Kubeflow Trainer's controller before you install"
    )


def execute_doctor(arguments: Namespace) -> int:
    cluster, failed = connect_to_cluster(arguments), False
    with translated_errors():
        results = run_checks(
            cluster.api,
            arguments.namespace or None,
            cluster.default_namespace,
            arguments.timeout,
            trainjobs=arguments.trainjobs,
        )
        for name, result in results:
            print(f"{result.status:<8}{name:<12} {printable(result.text)}", flush=True)
            failed |= result.status == FAIL
    return int(failed)
