"""The fast reader either agrees with PyYAML or declines."""

import random
from pathlib import Path

from torchrelay.kube.config.document import parse_yaml
from torchrelay.kube.plain_yaml import read_plain_yaml

AS_KUBECTL_WRITES = """\
apiVersion: v1
clusters:
- cluster:
    certificate-authority-data: LS0tLS1CRUdJTi+/Cg==
    insecure-skip-tls-verify: false
    server: https://10.0.0.1:6443
  name: arn:aws:eks:us-east-1:007:cluster/a
contexts:
- context:
    cluster: a
    namespace: 007
  name: me@a
current-context: me@a
kind: Config
preferences: {}
users:
- name: me
  user:
    exec:
      args:
      - --region
      - us-east-1
      command: aws
      env: null
      installHint: ""
"""
SLIPS = [*" \t\n\r-:#&*!|>'\"%@`{}[],?~=.\\é\x85", ": ", "- ", "\n  ", "\n- ", "null", "<<", "---", "a", "  "]


def test_what_kubectl_writes_needs_no_library():
    assert read_plain_yaml(AS_KUBECTL_WRITES) == parse_yaml(AS_KUBECTL_WRITES, Path("config"))


def test_any_edit_of_it_is_read_as_pyyaml_reads_it_or_declined():
    chance, understood = random.Random(1), 0
    for _ in range(20_000):
        text = AS_KUBECTL_WRITES
        for _ in range(chance.randint(1, 3)):
            starts = [at + 1 for at, char in enumerate(text) if char == "\n"]
            at = chance.choice([chance.randrange(len(text)), chance.choice(starts)])
            text = (
                text[:at]
                + chance.choice(["", chance.choice(SLIPS)])
                + text[at + chance.choice([0, 1, 2, 9]) :]
            )
        if (found := read_plain_yaml(text)) is not None:
            understood += 1
            assert found == parse_yaml(text, Path("config")), text
    assert understood > 2000
