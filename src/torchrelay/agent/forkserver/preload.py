"""Preload a program's slow imports, and detect when they no longer match what a cold start would import."""

from __future__ import annotations

import importlib
import os
import sys
from contextlib import contextmanager, suppress
from typing import Any, Callable, Iterable, Iterator

from torchrelay.agent.forkserver import ColdStartRequired, finder, process_state
from torchrelay.agent.forkserver.scan import Import, ImportScan
from torchrelay.agent.rank import ATTEMPT_VARIABLES, Program, modules

_FORK_SAFE_CUDA_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_ENVIRON_MODULES = ("os", "collections.abc", "_collections_abc")
# For each module, the slow ones that it imports on first use.
_LATER_IMPORTS = {
    # On first use of an optimizer, of DistributedDataParallel, of a checkpoint.
    "torch": ("torch._dynamo", "torch.distributed.checkpoint"),
    # With the code of any model.
    "transformers.modeling_utils": ("transformers.generation.utils", "transformers.modeling_layers"),
}


class Preloader:
    """Runs the imports when it is created, or raises ColdStartRequired."""

    def __init__(self, program: Program, preload: list[str], send: Callable[[str, str], None]) -> None:
        self._program = program
        self._send = send
        self._first_entries = finder.first_path_entries(program)
        self._scan = ImportScan(program)
        self._sources = _signatures(self._scan.files)
        findings = self._scan.findings
        if findings.early_write:
            raise ColdStartRequired(f"{findings.early_write} sets the environment before torch is imported")
        self._check_shadowing()
        with process_state.record(), _watching_environment() as reads:
            for each in findings.leading:
                self._import(each)
            leading_reads = len(reads)
            if findings.imports_torch:
                self._import(Import("torch", is_optional=True))
            for each in findings.lazy:
                self._import(each)
            for name in preload:
                self._preload(name)
            for names in [names for loaded, names in _LATER_IMPORTS.items() if loaded in sys.modules]:
                for name in names:
                    self._import(Import(name, is_optional=True))
            _fill_caches()
        for variable, reader in reads:
            is_missing = variable in ATTEMPT_VARIABLES and variable not in os.environ
            if is_missing and reader not in process_state.RANK_READERS:
                raise ColdStartRequired(f"{reader} reads {variable} as it is imported")
        self._early_reads = dict(reads[leading_reads:])
        """Variables read by imports that a cold start makes later, when the script may have set them."""
        self._check_early_reads()
        self._check_shadowing()
        files = (finder.file_of(module) for module in list(sys.modules.values()))
        self._installed = _signatures([file for file in files if file and finder.is_installed_file(file)])

    def what_changed(self) -> str:
        """Return why the preloaded modules are stale, or an empty string."""
        importlib.invalidate_caches()
        for file, signature in _signatures(self._installed).items():
            if signature != self._installed[file]:
                return f"{file} has changed"
        try:
            self._check_shadowing()
            if finder.first_path_entries(self._program) != self._first_entries:
                return f"{self._program.target} has moved"
            if _signatures(self._sources) != self._sources:
                scan = ImportScan(self._program)
                if scan.findings != self._scan.findings:
                    return f"the imports of {self._program.target} have changed"
                self._scan, self._sources = scan, _signatures(scan.files)
                self._check_early_reads()
        except ColdStartRequired as reason:
            return str(reason)
        return ""

    def _preload(self, name: str) -> None:
        found = finder.find(name, self._first_entries)
        if found and not finder.is_installed(found[0]):
            problem = "it is the project's own code, which every rank imports afresh"
        else:
            problem = self._import(Import(name, is_optional=True))
        if problem:
            self._send("note", f"{name} is not preloaded: {problem}")

    def _check_early_reads(self) -> None:
        for variable in sorted(self._scan.variables_set.intersection(self._early_reads)):
            reader = self._early_reads[variable]
            raise ColdStartRequired(f"the script sets {variable}, which {reader} reads as it is imported")

    def _check_shadowing(self) -> None:
        directories = [*self._scan.findings.inserted, *self._first_entries, *modules.pythonpath()]
        for name, file in modules.shadowed(sys.modules, directories).items():
            raise ColdStartRequired(f"{file} hides the installed module {name}")

    def _import(self, wanted: Import) -> str:
        """Import a module. Return the error message if an optional import failed."""
        self._send("importing", wanted.module)
        try:
            __import__(wanted.module, fromlist=wanted.names)
        except BaseException as error:
            if not (wanted.is_optional and isinstance(error, ImportError)):
                raise ColdStartRequired(f"importing {wanted.module} raised {error!r}") from error
            return str(error)
        return ""


@contextmanager
def _watching_environment() -> Iterator[list[tuple[str, str]]]:
    """Record each environment variable that is read by name, with the module that read it."""
    reads: list[tuple[str, str]] = []
    environ_class: Any = type(os.environ)
    look_up = environ_class.__getitem__

    def noting_look_up(environ: Any, name: Any) -> Any:
        frame = sys._getframe(1)
        is_by_name = True
        while frame.f_back and frame.f_globals.get("__name__") in _ENVIRON_MODULES:
            is_by_name = is_by_name and frame.f_code.co_name not in ("__iter__", "copy")
            frame = frame.f_back
        if is_by_name:
            reads.append((name, frame.f_globals.get("__name__", "a module")))
        return look_up(environ, name)

    # With this, an import's `torch.cuda.is_available()` leaves CUDA usable in forks.
    is_ours = _FORK_SAFE_CUDA_CHECK not in os.environ
    os.environ.setdefault(_FORK_SAFE_CUDA_CHECK, "1")
    environ_class.__getitem__ = noting_look_up
    try:
        yield reads
    finally:
        environ_class.__getitem__ = look_up
        if is_ours:
            os.environ.pop(_FORK_SAFE_CUDA_CHECK, None)


def _signatures(files: Iterable[str]) -> dict[str, tuple[int, int] | None]:
    """Return each file's modification time and size, or None if it is gone."""
    signatures: dict[str, tuple[int, int] | None] = dict.fromkeys(files)
    for file in signatures:
        try:
            found = os.stat(file)  # noqa: PTH116  # Thousands for each attempt, and a Path triples the time.
        except OSError:
            continue
        signatures[file] = found.st_mtime_ns, found.st_size
    return signatures


def _fill_caches() -> None:
    """Do work that libraries put off until first use. In `from_pretrained`, it is half of a small restart."""
    if conversions := sys.modules.get("transformers.conversion_mapping"):
        with suppress(Exception):  # Another version may differ, and then only loses the time.
            conversions.get_checkpoint_conversion_mapping("")
