"""MkDocs hooks that generate the references, and publish the repository files that the manual links to.

The pages under docs/ are written to be read in a checkout too, so they link to files outside docs/, such as
the README and the examples. The site has a page for each of those.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import yaml
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, InclusionLevel

CHECKOUT = Path(__file__).resolve().parents[1]
DOCS = CHECKOUT / "docs"

PUBLIC_MODULES = ("torchrelay", "torchrelay.train", "torchrelay.train.hf", "torchrelay.train.lightning")
KUBERNETES_FIELDS = {"template", "metrics"}
"""Fields of Kubernetes' own types, which `kubectl explain` describes."""

RELATIVE_LINK = re.compile(r"(?P<text>\[(?:`[^`\n]*`|[^\[\]`])*\])\((?P<path>[^):#\s]+)(?P<anchor>#[^)]*)?\)")
IMAGE_LINK = re.compile(r'<a href="([^"]*)"><img src="([^"]*)"[^>]* alt="([^"]*)"></a>')
SUBCOMMANDS = re.compile(r"(?m)^  [A-Z]+\n((?:    .*\n)+)")


def on_files(files, config):
    generated = {"cli": cli_reference(), "api": python_reference(), "crd": crd_reference()}
    pending = [Path(file.abs_src_path) for file in files.documentation_pages()] + [CHECKOUT / "README.md"]
    seen = set(pending)
    while pending:
        source = pending.pop()
        text, linked = site_page(source)
        uri = uri_of(source)
        if original := files.get_file_from_path(uri):
            original.content_string = text
        else:
            files.append(File.generated(config, uri, content=text, inclusion=InclusionLevel.NOT_IN_NAV))
        pending += linked - seen
        seen |= linked
    for name, text in generated.items():
        files.append(File.generated(config, f"reference/{name}.md", content=text))
    return files


def uri_of(source):
    """Return where a file of the repository goes in the site."""
    if source.is_relative_to(DOCS):
        return source.relative_to(DOCS).as_posix()
    if source == CHECKOUT / "README.md":
        return "index.md"
    # MkDocs does not serve a hidden file.
    name = re.sub(r"(^|/)\.", r"\1", source.relative_to(CHECKOUT).as_posix())
    return f"repository/{name.removesuffix('.md')}.md"


def site_page(source):
    """Return a file as the site's Markdown, and the files outside docs/ that it links to."""
    if source.suffix != ".md":
        listing = f"````{source.suffix.lstrip('.')}\n{source.read_text()}````\n"
        return f"---\nsearch:\n  exclude: true\n---\n# `{source.relative_to(CHECKOUT)}`\n\n{listing}", set()
    linked = set()

    def relink(link):
        target = (source.parent / link["path"]).resolve()
        if not target.exists():
            return link[0]  # MkDocs reports it, unless it is not a link but code.
        if target.is_dir():
            return link["text"][1:-1]
        if not target.is_relative_to(DOCS):
            linked.add(target)
        path = os.path.relpath(uri_of(target), Path(uri_of(source)).parent)
        return f"{link['text']}({path}{link['anchor'] or ''})"

    text = re.sub(r"(?m)^( *```\w+) test=.*", r"\1", source.read_text()).replace("```diagram", "```text")
    # MkDocs resolves only the links that are written in Markdown.
    text = IMAGE_LINK.sub(r"![\3](\2)", text)
    return RELATIVE_LINK.sub(relink, text), linked


def torchrelay(*arguments):
    command = [sys.executable, "-m", "torchrelay", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def cli_reference():
    sections = list(command_sections())
    if len(sections) < 2:
        raise PluginError("found no commands in 'torchrelay --help'")
    return "\n".join(
        [
            "# CLI flags\n\nThe `--help` of each [command](commands.md). All take the global flags.\n",
            *sections,
        ]
    )


def command_sections(*words):
    """Yield a section for a command, and for each of its subcommands."""
    text = torchrelay(*words, "--help")
    own = re.sub(r"(?m)^global flags:\n(  .*\n)+\n?", "", text) if words else text
    yield f"## {' '.join(words) or 'torchrelay'}\n\n```text\n{own.strip()}\n```\n"
    for name in re.findall(r"(?m)^    ([a-z][\w-]*)", "".join(SUBCOMMANDS.findall(text))):
        yield from command_sections(*words, name)


def python_reference():
    introduction = (
        "# Python API\n\nFor examples, see [Python client](python.md), "
        "[Checkpoint and resume](../guides/checkpoints.md) and [the callbacks](../guides/frameworks.md).\n"
    )
    return "\n".join([introduction, *(f"::: {module}\n" for module in PUBLIC_MODULES)])


def crd_reference():
    lines = ["# CRD fields", "", "For how these fields behave, see [PyTorchJob manifests](jobs.md)."]
    for crd in yaml.safe_load_all(torchrelay("install", "--print", "--crds-only")):
        [version] = crd["spec"]["versions"]
        lines += ["", f"## {crd['spec']['group']}/{version['name']}"]
        for part in ("spec", "status"):
            schema = version["schema"]["openAPIV3Schema"]["properties"][part]
            lines += ["", f"### {part}", "", "| Field | Type | Description |", "|---|---|---|"]
            lines += field_rows(schema)
    return "\n".join([*lines, ""])


def field_rows(schema, path=""):
    """Yield a table row for each field below a schema, at any depth."""
    if "items" in schema:
        yield from field_rows(schema["items"], f"{path}[]")
    if isinstance(schema.get("additionalProperties"), dict):
        yield from field_rows(schema["additionalProperties"], f"{path}.*")
    for name, field in schema.get("properties", {}).items():
        full_name = f"{path}.{name}".lstrip(".")
        notes = [field.get("description", "").replace("<", "&lt;").replace("|", "&#124;")]
        if name in schema.get("required", ()):
            notes.append("Required.")
        if "enum" in field:
            notes.append(f"One of {', '.join(f'`{value}`' for value in field['enum'])}.")
        yield f"| `{full_name}` | {field.get('type', 'number or string')} | {' '.join(notes)} |"
        if name not in KUBERNETES_FIELDS:
            yield from field_rows(field, full_name)
