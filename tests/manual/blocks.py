"""What the `blocks` fixture gives a test. The package's docstring shows its use."""

import re
import textwrap
from pathlib import Path

from tests.manual.matching import first_mismatch
from tests.manual.shell import split_commands


class Blocks:
    def __init__(self, blocks, shell):
        self.shell = shell
        self._waiting = list(blocks)
        self._commands = []
        """What is left of the `sh` block in hand."""
        self._fillings = {}

    @property
    def unused(self):
        return [*(f"`{command}`" for command in self._commands), *map(str, self._waiting)]

    def fill(self, texts=(), /, **placeholders):
        """Replace whole words from now on: `fill(NAME="digits")`, or `fill({"example.com": server})`."""
        self._fillings |= dict(texts) | placeholders

    def turn_to(self, page):
        """Take the blocks of the page with this file name next."""
        assert any(block.page.name == page for block in self._waiting), f"no block is left in {page}"
        self._waiting.sort(key=lambda block: block.page.name != page)

    def run(self, *, code=0):
        """Run a `sh` block, or the rest of one, and return its output. `code` is for its last command."""
        output = ""
        while len(self._in_hand()) > 1:
            output += self.step()
        return output + self.step(code=code)

    def step(self, beginning="", *, code=0, input=""):
        """Run one command, and return its output. With `code=None`, any exit code will do."""
        return self.shell.run(self._next_command(beginning), code=code, input=input)

    def start(self, beginning=""):
        """Start one command. It has `output`, `interrupt()` and `wait(code=0)`, and ends with the test."""
        return self.shell.start(self._next_command(beginning))

    def python(self, **names):
        """Run a `python` block in this process, with these globals. Returns the globals that it leaves."""
        block = self._next_block("python")
        exec(compile("\n" * block.line + self._filled(block.text), block.page, "exec"), names)
        return names

    def write(self, path, *, before="", after=""):
        """Write a block to a file, between what a fragment needs to be whole. Returns the path."""
        path = Path(path).absolute()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(before + self.take() + after)
        return path

    def shows(self, output, *, varying=None):
        """Compare a sample of output with the real one. `varying` is a pattern of what else may differ."""
        block = self._next_block()
        line = first_mismatch(self._filled(block.text), output, varying=varying)
        assert line is None, f"{block} shows\n{line}\nbut, at that place, the output does not:\n{output}"

    def excerpt_of(self, path):
        """Check that a block is lines of a file, at any depth. A line of `...` leaves some out."""
        block = self._next_block()
        source = f"\n{Path(path).read_text()}"
        for part in re.split(r"^ *\.\.\.\n", block.text, flags=re.MULTILINE):
            forms = [f"\n{textwrap.indent(part, ' ' * depth)}" for depth in range(0, 20, 2)]
            ends = [source.index(form) + len(form) - 1 for form in forms if form in source]
            assert ends, f"{block} has these lines, and {path} does not:\n{part}"
            source = source[min(ends) :]

    def take(self):
        """A block's text, for a test that puts it to use in its own way."""
        return self._filled(self._next_block().text)

    def _next_block(self, language=None):
        assert not self._commands, f"`{self._commands[0]}` has yet to run"
        assert self._waiting, "no further block names this test"
        block = self._waiting.pop(0)
        assert language in (None, block.language), f"{block} is {block.language}, not {language}"
        return block

    def _in_hand(self):
        if not self._commands:
            self._commands = split_commands(self._next_block("sh").text)
        return self._commands

    def _next_command(self, beginning):
        command = self._in_hand().pop(0)
        assert command.startswith(beginning), f"the next command is `{command}`, not `{beginning}...`"
        return self._filled(command)

    def _filled(self, text):
        if not self._fillings:
            return text
        words = "|".join(map(re.escape, sorted(self._fillings, key=len, reverse=True)))
        return re.sub(rf"(?<![\w$])(?:{words})(?!\w)", lambda found: str(self._fillings[found[0]]), text)
