"""Write the Helm chart, and the manual's RBAC table, from torchrelay.install. `make chart` runs it."""

import json
import re
import shutil
from importlib.metadata import metadata
from pathlib import Path

import msgspec

from torchrelay.cli.render.output import dump_yaml
from torchrelay.install import manifests, rbac
from torchrelay.install.placeholders import PLACEHOLDER, When, is_placeholder
from torchrelay.install.settings import Settings

CHECKOUT = Path(__file__).resolve().parents[1]
CHART = CHECKOUT / "charts/torchrelay"
MANUAL = CHECKOUT / "docs/guides/rbac.md"

NOTICE = "Written by scripts/chart.py from src/torchrelay/install. Change that, and run 'make chart'."
# Values that are not left out when they are empty.
ALWAYS = {
    "image": 'required "set image to one that you built from the Dockerfile" .Values.image | toJson',
    "namespace": ".Release.Namespace | toJson",
    "replicas": ".Values.replicas | toJson",
    "values": "toJson .Values | toJson",
}
NOTES = """\
The operator is in {{ .Release.Namespace }}, for {{ .Values.watchNamespace | default "all namespaces" }}.
Check it, and that no other operator runs the same jobs:

  torchrelay doctor -n {{ .Release.Namespace }}
"""


def chart_files():
    """Each file's text, by its path in the chart."""
    package = metadata("torchrelay")
    about = {
        "apiVersion": "v2",
        "name": "torchrelay",
        "description": "The operator of Kubeflow's and KubeDL's PyTorchJobs, and of TrainJobs.",
        "version": package["Version"],
        "appVersion": package["Version"],
    }
    schema = msgspec.json.schema(Settings)["$defs"]["Settings"]
    values = "".join(
        f"\n# {schema['properties'][name]['description']}\n{dump_yaml([{name: value}])}"
        for name, value in Settings().values.items()
    )
    # Helm adds `global` to a subchart's values.
    strict = {
        "type": "object",
        "properties": schema["properties"] | {"global": {}},
        "additionalProperties": False,
    }
    templates = manifests.templates() | {
        "trainjobs": manifests.train_jobs_hook(),
        "uninstall": manifests.uninstall_hook(),
    }
    return {
        "Chart.yaml": f"# {NOTICE}\n{dump_yaml([about])}",
        "values.yaml": f"# {NOTICE}\n{values}",
        "values.schema.json": f"{json.dumps(strict, indent=2)}\n",
        "templates/NOTES.txt": NOTES,
        **{
            f"templates/{name}.yaml": f"{{{{- /* {NOTICE} */}}}}\n{as_template(items)}"
            for name, items in templates.items()
        },
    }


def as_template(items):
    text = "".join(
        f"- {item}\n" if isinstance(item, str) else f"---\n{dump_yaml([item])}" for item in with_marks(items)
    )
    lines = text.replace("{{", '{{ "{{" }}').splitlines()
    return "".join(f"{in_helms_words(line)}\n" for line in lines)


def with_marks(part):
    """Each `When` becomes its items, between two texts that mark its start and its end."""
    if isinstance(part, dict):
        return {key: with_marks(value) for key, value in part.items()}
    if not isinstance(part, list):
        return part
    marked = []
    for item in part:
        if isinstance(item, When):
            marked += [f"<<if {helms_condition(item.condition)}>>", *with_marks(item.items), "<<end >>"]
        else:
            marked.append(with_marks(item))
    return marked


def helms_condition(condition):
    value = f".Values.{condition.name}"
    if condition.equals is None:
        return f"not {value}" if condition.negated else value
    return f'{"ne" if condition.negated else "eq"} {value} "{condition.equals}"'


def in_helms_words(line):
    indent, lead, value = re.fullmatch(r"( *)((?:- )?(?:[\w./-]+: )?)(.*)", line).groups()
    if mark := re.fullmatch(r"<<(if .*|end) ?>>", value):
        return f"{indent}{{{{- {mark[1]} }}}}"
    if not PLACEHOLDER.search(value):
        return line
    if not is_placeholder(value):
        # values.schema.json keeps quotes out of the values that texts hold.
        text = PLACEHOLDER.sub(lambda found: f"{{{{ {expression_of(found[1])} }}}}", value)
        return f'{indent}{lead}"{text}"'
    name = PLACEHOLDER.fullmatch(value)[1]
    if name in ALWAYS:
        return f"{indent}{lead}{{{{ {ALWAYS[name]} }}}}"
    opening = f"{'range' if lead == '- ' else 'with'} {expression_of(name)}"
    return f"{indent}{{{{- {opening} }}}}\n{indent}{lead}{{{{ toJson . }}}}\n{indent}{{{{- end }}}}"


def expression_of(name):
    return ".Release.Namespace" if name == "namespace" else f".Values.{name}"


def with_rbac_table(manual):
    """The manual, with its RBAC table regenerated."""
    rows = ["| Where | Resource | Verbs | For |", "|---|---|---|---|"]
    for where, permissions in (
        ("Jobs' namespaces", rbac.JOB_PERMISSIONS),
        ("Its own", rbac.OWN_NAMESPACE_PERMISSIONS),
    ):
        for each in permissions:
            groups = each.rule["apiGroups"]
            suffix = f".{groups[0]}" if len(groups) == 1 and groups[0] else ""
            resources = ", ".join(f"`{resource}{suffix}`" for resource in each.rule["resources"])
            scope = f" named `{each.name}`" if each.name else " of both groups" * (len(groups) > 1)
            rows.append(
                f"| {where} | {resources}{scope} | {', '.join(each.rule['verbs'])} | {each.purpose} |"
            )
    text, count = re.subn(rf"(?m)^{re.escape(rows[0])}\n(\|.*\n)*", "\n".join([*rows, ""]), manual)
    assert count == 1, f"{MANUAL} has no RBAC table"
    return text


def main():
    files = chart_files()
    shutil.rmtree(CHART, ignore_errors=True)
    for name, text in files.items():
        (CHART / name).parent.mkdir(parents=True, exist_ok=True)
        (CHART / name).write_text(text)
    MANUAL.write_text(with_rbac_table(MANUAL.read_text()))


if __name__ == "__main__":
    main()
