"""A manifest gives the same job however it was saved, and a file past a limit is refused."""

import json

import pytest
import yaml

from torchrelay import InvalidJob
from torchrelay.dialects.files import read_manifests
from torchrelay.dialects.yaml import MAX_BYTES, MAX_DEPTH, MAX_VALUES, read_documents

POD = {
    "spec": {"containers": [{"name": "pytorch", "image": "train:1", "args": ["é😀", "2026-01-02", "1:30"]}]}
}
JOB = {
    "apiVersion": "kubeflow.org/v1",
    "kind": "PyTorchJob",
    "metadata": {"name": "train"},
    "spec": {
        "nprocPerNode": "2",
        "pytorchReplicaSpecs": {"Master": {"template": POD}, "Worker": {"replicas": 2, "template": POD}},
    },
}
YAML = """\
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train  # a comment
  labels:
spec:
  nprocPerNode: 2
  pytorchReplicaSpecs:
    Master: &role
      template:
        spec:
          containers:
          - {name: pytorch, image: "train:1", args: [é😀, 2026-01-02, 1:30]}
    Worker:
      <<: *role
      replicas: 2
"""
FROM_SERVER = JOB | {
    "metadata": {
        "name": "train",
        "uid": "1",
        "generation": 3,
        "resourceVersion": "7",
        "creationTimestamp": "2026-01-02T03:04:05Z",
        "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "{}"},
        "managedFields": [{"manager": "kubectl", "fieldsV1": {"f:spec": {}}}],
    },
    "status": {"conditions": [{"type": "Failed", "status": "True"}]},
}
FORMS = {
    "anchors and a merge": YAML.encode(),
    "CRLF": YAML.replace("\n", "\r\n").encode(),
    "CR": YAML.replace("\n", "\r").encode(),
    "byte-order mark": YAML.encode("utf-8-sig"),
    "UTF-16, as PowerShell redirects": YAML.encode("utf-16"),
    "empty documents around it": f"---\n# from a chart\n---\n{YAML}...\n---\n".encode(),
    "roles in another case": YAML.replace("Master", "master").replace("Worker", "WORKER").encode(),
    "flow style": yaml.safe_dump(JOB, default_flow_style=True).encode(),
    "JSON": json.dumps(JOB).encode(),
    "JSON with tabs, CRLF and a mark": json.dumps(JOB, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"),
    "numbers with a point": json.dumps(JOB).replace('"replicas": 2', '"replicas": 2.0').encode(),
    "a JSON array": json.dumps([JOB]).encode(),
    "a List": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [JOB]}).encode(),
    "a PyTorchJobList": json.dumps({"kind": "PyTorchJobList", "items": [JOB]}).encode(),
    "kubectl get -o yaml": yaml.safe_dump(FROM_SERVER).encode(),
}


def read(data):
    return [found.manifest for found in read_manifests(data, "job.yaml")]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_job(form):
    assert read(FORMS[form]) == [JOB]


@pytest.mark.parametrize(
    "data",
    [f"{YAML}---\n{YAML}", f"\ufeff---\n{YAML}\ufeff---\n{YAML}", f"{json.dumps(JOB)}\n{json.dumps(JOB)}"],
    ids=["YAML", "files with marks, joined", "JSON"],
)
def test_several_documents(data):
    assert read(data.encode()) == [JOB, JOB]


def test_a_key_of_its_own_beats_a_merged_one_and_the_first_merged_beats_the_second():
    [document] = read_documents(b"a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 3, <<: [*a, *b]}")
    assert document["c"] == {"x": 3, "y": 1, "z": 2}


def alias_bomb(leaf):
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, 12)]
    return "\n".join([f"l0: &l0 {leaf}", *levels])


UNREADABLE = {
    "too large": ("#" * (MAX_BYTES + 1), "is larger than 3 MiB; split it"),
    "deep YAML": ("a: " + "[" * 100_000, f"deeper than {MAX_DEPTH} levels"),
    "deep JSON": ("[" * 100_000, f"deeper than {MAX_DEPTH} levels"),
    "JSON just too deep": ("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1), f"deeper than {MAX_DEPTH} levels"),
    "many values": (json.dumps([0] * MAX_VALUES), f"more than {MAX_VALUES:,} values"),
    "alias bomb": (alias_bomb("x"), f"more than {MAX_VALUES:,} values"),
    "alias bomb of text": (alias_bomb("x" * 100_000), "with its aliases expanded"),
    "alias to itself": ("a: &a [*a]", "no alias refer to itself"),
    "merge of itself": ("a: &a {<<: *a}", "no alias refer to itself"),
    "unknown alias": ("a: *b", "line 1, column 4: not valid YAML"),
    "duplicate key": (YAML + "      replicas: 3\n", "Worker.replicas: duplicate key on line 17; keep one"),
    "duplicate JSON key": ('{"spec": {"a": 1, "a": 2}}', "spec.a: duplicate key; keep one"),
    "tab": ("a:\n\tb: 1", "line 2, column 1: not valid YAML"),
    "cut-off JSON": ('{"kind": "PyTorchJob",', "is not valid JSON"),
    "Python tag": ("a: !!python/object/apply:os.system x", "a: has the YAML tag"),
    "tagged nonsense": ("a: !!int x", "a: is not a valid int"),
    "huge number": ("a: " + "9" * 5000, "a: is not a valid int"),
    "unfilled template": ("image: {{ image }}", "image: the key on line 1 is not text"),
    "control character": ("a: \x00", "control character"),
    "empty": ("# nothing\n", "holds no job"),
    "empty List": ("kind: List\nitems: []", "holds no job"),
    "prose": ("hello", "is not a Kubernetes object"),
}


@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_file_is_one_line_that_names_it(case):
    text, advice = UNREADABLE[case]
    with pytest.raises(InvalidJob) as caught:
        read(text.encode())
    [line] = str(caught.value).splitlines()
    assert line.startswith("job.yaml: ")
    assert advice in line


def test_another_encoding_is_refused_with_its_line():
    with pytest.raises(InvalidJob, match="line 2: is not UTF-8 text; save the file as UTF-8"):
        read("a: 1\nb: é".encode("latin-1"))
