"""The manual, parsed: its blocks, inline code, links and anchors."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

from tests.support import CHECKOUT


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    tests: list[str]
    text: str

    def __str__(self):
        return f"the block at {self.page.name}:{self.line}"


class Page:
    def __init__(self, path):
        self.path = path
        self._tokens = MarkdownIt().enable("table").parse(path.read_text())

    @property
    def blocks(self):
        """An indented block counts too, and has no way to name a test."""
        return [self._block(token) for token in self._tokens if token.type in ("fence", "code_block")]

    @property
    def inline_code(self):
        return [token.content for token in self._inline if token.type == "code_inline"]

    @property
    def links(self):
        html = "".join(each.content for each in (*self._tokens, *self._inline) if "html" in each.type)
        targets = [token.attrGet("href") or token.attrGet("src") for token in self._inline]
        return [*filter(None, targets), *re.findall(r'(?:href|src)="([^"]*)"', html)]

    @property
    def headings(self):
        return [
            "".join(child.content for child in heading.children)
            for opening, heading in zip(self._tokens, self._tokens[1:], strict=False)
            if opening.type == "heading_open"
        ]

    @property
    def anchors(self):
        """Return the anchors that GitHub makes from the headings."""
        found = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in self.headings]
        return {
            f"{anchor}-{repeats}" if (repeats := found[:at].count(anchor)) else anchor
            for at, anchor in enumerate(found)
        }

    @property
    def _inline(self):
        return [child for token in self._tokens for child in token.children or ()]

    def _block(self, token):
        tests = re.findall(r"\btest=(\S+)", token.info)
        language = token.info.partition(" ")[0]
        return Block(self.path, token.map[0] + 1, language, tests, token.content)


def paths():
    return [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/**/*.md"), key=lambda path: path.name)]


@cache
def page(path):
    return Page(path)


def blocks_naming(*tests):
    return [block for path in paths() for block in page(path).blocks if set(block.tests) & set(tests)]
