"""YAML that kubectl reads back as it was meant."""

from collections.abc import Iterable

import yaml


def dump_all(documents: Iterable[object]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_str(self, data: str) -> yaml.ScalarNode:
        # kubectl reads `y`, `n` and `1e3` as a flag or a number, where PyYAML sees no need for quotes.
        ambiguous = data in ("y", "Y", "n", "N") or data[:1].isdigit() or data[:1] in "+-."
        # Only double quotes keep YAML's other line breaks, such as U+0085.
        exotic = not data.replace("\n", "").isprintable()
        style = (
            '"'
            if exotic
            else "|"
            if "\n" in data
            else '"'
            if ambiguous and not data.startswith("--")
            else None
        )
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(str, _Dumper.represent_str)
