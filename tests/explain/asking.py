"""Making jobs cheaply, and asking `why` until it has the expected answer."""

import contextlib
import shlex
from pathlib import Path

import pytest

from tests.lab import BASE_IMAGE
from tests.support import until
from tests.support.backends import api_path
from torchrelay import TorchrelayError
from torchrelay.cli import main, parser
from torchrelay.kube import Api

TRAINEE = str(Path(__file__).with_name("trainee.py"))
LOADER = str(Path(__file__).with_name("loader.py"))
SUPERVISED = {"torchrelay/supervise": "true"}


def submit(name, *flags, command="sleep 600"):
    """The real command, less the start of an interpreter."""
    assert main(["submit", "pytorch", f"--name={name}", f"--image={BASE_IMAGE}", *flags, command]) == 0


def create(cluster, kind, name, **fields):
    path = kind if kind.startswith("/") else api_path(kind, cluster.namespace)
    return cluster.lab.request("POST", path, {"metadata": {"name": name}} | fields)


def set_limit(client, name, flag, duration):
    """A short limit is set only once the job is where it should strike. None restores the default."""
    client.patch(name, {"metadata": {"annotations": {f"torchrelay/{flag}": duration}}})


def until_ranks_are_in(client, name, *functions):
    def places():
        with contextlib.suppress(TorchrelayError):  # No rank runs yet.
            stacks = sorted((each for each in client.stacks(name) if each.frames), key=lambda each: each.rank)
            return tuple(each.frames[0].rpartition(" in ")[2] for each in stacks)

    until(lambda: places() == functions, f"the ranks to be in {functions}")


def text_of(answer):
    return "\n".join([answer.summary, *answer.evidence, answer.advice, shlex.join(answer.command)])


def expect(client, name, kind, first_line, *elsewhere, verdict=None, seconds=60):
    """Returns the answer. Each on the way must be short, and name only commands that parse."""
    answers = []

    def is_given():
        answers.append(answer := client.why(name))
        has_words = first_line in answer.summary and all(each in text_of(answer) for each in elsewhere)
        return answer.kind == kind and has_words and verdict in (None, answer.verdict)

    try:
        until(is_given, seconds=seconds)
    except AssertionError:
        pytest.fail(
            f"expected {kind} {first_line!r} {elsewhere}, not {answers[-1].kind}:\n{text_of(answers[-1])}"
        )
    for answer in answers:
        assert len(answer.evidence) <= 8
        if answer.command[:1] == ("torchrelay",):
            parser.parse(answer.command[1:])
    print(f"--- {kind} ({answers[-1].verdict})\n{text_of(answers[-1])}")
    assert answers[-1].advice or not answers[-1].is_trouble
    return answers[-1]


@contextlib.contextmanager
def counting_requests():
    """The paths that this process asks the API server for."""
    paths = []

    def counted(method):
        def call(self, *arguments, **options):
            paths.append(next(each for each in arguments if each.startswith("/")))
            return method(self, *arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("request", "items", "stream"):
            patch.setattr(Api, name, counted(getattr(Api, name)))
        yield paths


def newcomers_kubeconfig(cluster):
    """Of a user who may read jobs and pods in the namespace, and nothing else."""
    rule = {
        "apiGroups": ["", "kubeflow.org", "training.kubedl.io"],
        "resources": ["pods", "pytorchjobs"],
        "verbs": ["get", "list", "watch"],
    }
    rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{cluster.namespace}"
    create(cluster, f"{rbac}/roles", "reader", rules=[rule])
    role, user = {"kind": "Role", "name": "reader"}, {"kind": "User", "name": "newcomer"}
    create(cluster, f"{rbac}/rolebindings", "reader", roleRef=role, subjects=[user])
    # The API server authorizes from a cache.
    right = {"namespace": cluster.namespace, "verb": "list", "resource": "pods"}
    review = {"spec": {"user": "newcomer", "resourceAttributes": right}}
    reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    until(lambda: cluster.lab.request("POST", reviews, review)["status"]["allowed"], "the role to count")
    user = {"token": cluster.lab.token, "as": "newcomer"}
    return str(cluster.write_kubeconfig(cluster.folder / "newcomer", user))
