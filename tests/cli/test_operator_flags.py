"""What the operator makes of its flags, and of those of the operators that it replaces."""

import pytest

from torchrelay import plan
from torchrelay.cli.commands import operator
from torchrelay.cli.parser import parse
from torchrelay.model.errors import TorchrelayError

KUBEFLOWS = """--metrics-bind-address=:8080 --health-probe-bind-address :8081 --leader-elect=true
--leader-election-id=1ca428e5.training-operator.kubeflow.org --namespace=research --enable-scheme=pytorchjob
--enable-scheme=TFJob --gang-scheduler-name=Volcano --controller-threads=4
--kube-api-qps=20 --kube-api-burst=30
--pytorch-init-container-image=busybox --pytorch-init-container-max-tries=7 --webhook-server-port=9443
--webhook-service-name=training-operator --webhook-secret-name=training-operator-webhook-cert"""


def parsed(*flags):
    return parse(["operator", *map(str, flags)])


def warned_of(arguments):
    return [each.partition(" has no effect: ")[0] for each in operator.warnings(arguments)]


def test_each_of_kubeflows_flags_takes_effect_or_says_why_not():
    arguments = parsed(*KUBEFLOWS.split(), "--hostnetwork-port-range=100-200", "--network-policies")
    assert operator.planner_config(arguments) == plan.PlannerConfig(
        gang_scheduler="volcano",
        network_policies=True,
        supervised_network_policies=True,
        waiter=plan.InitContainerConfig("busybox", 7),
        host_ports=range(100, 200),
    )
    *flags, failover = warned_of(arguments)
    webhooks = [f"--webhook-{each}" for each in ("server-port", "service-name", "secret-name")]
    assert flags == [*webhooks, "--enable-scheme=TFJob"]
    assert "--advertise and --key-secret" in failover


def test_the_older_operators_flags():
    arguments = parsed("--alsologtostderr", "-v=1", "--monitoring-port=8443")
    assert (arguments.metrics_bind_address, warned_of(arguments)) == (("", 8443), ["--alsologtostderr", "-v"])


def test_with_no_flags_nothing_is_said_and_supervised_jobs_are_isolated():
    assert operator.planner_config(parsed()) == plan.PlannerConfig(supervised_network_policies=True)
    assert operator.planner_config(parsed("--no-supervised-network-policies")) == plan.CLUSTER
    assert warned_of(parsed("--leader-elect=false")) == []


@pytest.mark.parametrize(
    "flag",
    [
        "--advertise=:23450",
        "--metrics-bind-address=8080",
        "--health-probe-bind-address=:65536",
        "--monitoring-port=http",
        "--key-secret=../other",
        "--leader-election-id=Mine",
        "--kube-api-qps=nan",
        "--kube-api-qps=0",
        "--controller-threads=0",
        "--hostnetwork-port-range=30000-20000",
        "--log-format=xml",
    ],
)
def test_a_bad_value_is_refused_by_its_flag(flag):
    with pytest.raises(TorchrelayError, match=f"argument {flag.partition('=')[0]}: "):
        parsed(flag)


def template_in(file):
    return operator.planner_config(parsed("--pytorch-init-container-template-file", file)).waiter.template


def test_a_templates_variables_survive_the_parse_quoted_or_not(tmp_path):
    (tmp_path / "file").write_text("""
- name: wait
  image: {{.InitContainerImage}}
  command: ['sh', '-c', 'for i in $(seq {{ .MaxTries }}); do nslookup {{.MasterAddr}}; done', {{.MaxTries}}]
  resources: {limits: {cpu: 1}}
""")
    script = "for i in $(seq {{.MaxTries}}); do nslookup {{.MasterAddr}}; done"
    assert template_in(tmp_path / "file") == [
        {
            "name": "wait",
            "image": "{{.InitContainerImage}}",
            "command": ["sh", "-c", script, "{{.MaxTries}}"],
            "resources": {"limits": {"cpu": 1}},
        }
    ]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, "cannot read"),
        (b"- name: a\n image: [", "not valid YAML at line 2"),
        (b"\xff\xfe", "not valid YAML"),
        (b"name: a\nimage: b", "not a list of containers"),
        (b"- name: a", "give each a name and an image"),
        (b"- name: a\n  image: {{.Image}}", r"has \{\{.Image}}; use only"),
    ],
)
def test_a_bad_template_file_is_refused_at_start(tmp_path, text, problem):
    if text is not None:
        (tmp_path / "file").write_bytes(text)
    with pytest.raises(TorchrelayError, match=problem):
        template_in(tmp_path / "file")
