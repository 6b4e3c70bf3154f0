"""Make a local job's Pythons read the project's sources and config files as they were at its start.

The job's snapshot is a directory that holds a copy of each source under its absolute path. Imports and `open`
are redirected to the copies, so paths and `__file__` stay, and tracebacks show the source that ran.

`sitecustomize` installs this before other modules take a reference to `open`. So the bundle has it as a
top-level module, and it imports next to nothing.
"""

from __future__ import annotations

import builtins
import io
import os
import sys
from importlib.machinery import (
    BYTECODE_SUFFIXES,
    EXTENSION_SUFFIXES,
    ExtensionFileLoader,
    FileFinder,
    ModuleSpec,
    SourceFileLoader,
    SourcelessFileLoader,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin")
SUFFIXES = (".py", ".json", *CONFIG_SUFFIXES)
"""The files that can have a copy."""

_LIBRARY = os.path.dirname(os.__file__)
_INSTALLED = ("/site-packages/", "/dist-packages/")
_LOADERS = (
    (ExtensionFileLoader, EXTENSION_SUFFIXES),
    (SourceFileLoader, [".py"]),
    (SourcelessFileLoader, BYTECODE_SUFFIXES),
)
_open = io.open


def is_installed(path: str) -> bool:
    """Return whether a file or directory is in the standard library or among installed packages."""
    path += "/"
    return path.startswith(f"{_LIBRARY}/") or any(part in path for part in _INSTALLED)


class SourceSnapshot:
    """The copies in `root`, which lies in the job's directory. All processes of the job share them."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._job_directory = os.path.realpath(os.path.dirname(root))

    def mirror(self, directory: str) -> str | None:
        """Return where a directory's copies belong, or None if its files are not the project's."""
        if is_installed(directory):
            return None
        try:
            real = os.path.realpath(directory)
        except (OSError, ValueError):
            return None
        # The job's own directory has its synced code and its requirements.
        if is_installed(real) or f"{real}/".startswith(f"{self._job_directory}/"):
            return None
        return self.root + real

    def copy_of(self, file: object) -> str | None:
        """Return the path of a file's copy, if it has one."""
        copy = self._copy_path(file)
        return copy if copy and os.path.isfile(copy) else None

    def add(self, file: str) -> str | None:
        """Copy a file, unless it has a copy or the job wrote it. Return the copy's path, if there is one."""
        copy = self._copy_path(file)
        if not copy or os.path.isfile(copy):
            return copy
        if os.path.exists(f"{copy}.written"):
            return None
        try:
            content = _read(file)
        except OSError:
            return None  # The job gets the same error if it needs the file.
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        draft = f"{copy}.{os.urandom(8).hex()}"
        with _open(draft, "wb") as written:
            written.write(content)
        try:
            os.link(draft, copy)  # Of ranks that race, the first one's copy stands.
        except FileExistsError:
            pass
        finally:
            os.unlink(draft)
        return copy

    def release(self, file: object) -> None:
        """Let the job read a file from the disk from now on, as it must one that it generates."""
        if copy := self._copy_path(file):
            if copy.endswith(".py"):  # Only a module can get a copy later.
                _create(f"{copy}.written")
            try:  # noqa: SIM105
                os.unlink(copy)
            except OSError:
                pass

    def release_directory(self, directory: object) -> None:
        """Release every file below a directory that the job moves into place."""
        path = os.fspath(directory) if isinstance(directory, os.PathLike) else directory
        if isinstance(path, str) and (mirror := self.mirror(path)):
            for parent, _, names in os.walk(mirror):
                for name in names:
                    self.release(os.path.join(parent[len(self.root) :], name))

    def is_edited(self, file: str, copy: str) -> bool:
        """Return whether a file differs from its copy. The first process to find so says it in the log."""
        try:
            if _read(file) == _read(copy):
                return False
        except OSError:
            pass
        if _create(f"{copy}.edited") and sys.stderr:
            sys.stderr.write(
                f"torchrelay: {file} has changed, and the job keeps the version that it started with; "
                "a new job, as from 'run --replace', takes the new one\n"
            )
        return True

    def _copy_path(self, file: object) -> str | None:
        name = os.fspath(file) if isinstance(file, os.PathLike) else file
        if not isinstance(name, str) or not name.endswith(SUFFIXES):
            return None
        directory, name = os.path.split(name)
        mirror = self.mirror(directory)
        return mirror and os.path.join(mirror, name)


def install(root: str) -> None:
    """Redirect this process to the snapshot in `root`."""
    snapshot = SourceSnapshot(root)
    _redirect_open(snapshot)
    _redirect_loaders(snapshot)
    _redirect_finders(snapshot)
    _redirect_script(snapshot)

    def release_written(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR):
            snapshot.release(details[0])
        elif event == "os.rename":
            snapshot.release(details[1])
            snapshot.release_directory(details[1])
        elif event == "os.remove" and details[1] == -1 and not str(details[0]).endswith(".py"):
            snapshot.release(details[0])  # With a directory's descriptor in place of -1, the path is unknown.

    sys.addaudithook(release_written)


class _Open:
    """Replaces `open`. Like the builtin, it pickles by name and does not bind as a method."""

    def __init__(self, snapshot: SourceSnapshot) -> None:
        self._snapshot = snapshot
        self.__wrapped__ = _open
        self.__name__ = self.__qualname__ = "open"
        self.__module__, self.__doc__ = "io", _open.__doc__

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, file: Any, mode: str = "r", *others: Any, **options: Any) -> Any:
        try:
            # Before Python 3.10, pathlib gives an opener that only opens the path.
            has_opener = len(others) > 5 or (options.get("opener") and _caller() != "pathlib")
            is_plain_read = mode in ("r", "rt", "rb") and not has_opener
            copy = self._snapshot.copy_of(file) if is_plain_read else None
            # tarfile reads as many bytes as the file on the disk has.
            if copy and _caller() != "tarfile" and self._snapshot.is_edited(os.fspath(file), copy):
                options["opener"] = lambda _, flags: os.open(copy, flags)
            return _open(file, mode, *others, **options)
        except BaseException as error:
            _drop_frame(error)
            raise


def _redirect_open(snapshot: SourceSnapshot) -> None:
    """Redirect `open`, for tracebacks, `inspect`, `runpy` and config files that a script executes."""
    redirected, open_code = _Open(snapshot), io.open_code
    vars(builtins)["open"] = vars(io)["open"] = redirected
    vars(io)["open_code"] = lambda path: open_code(snapshot.copy_of(path) or path)
    if tokenize := sys.modules.get("tokenize"):  # A .pth file has imported it.
        vars(tokenize)["_builtin_open"] = redirected


def _redirect_loaders(snapshot: SourceSnapshot) -> None:
    """Load modules from their copies. One that has none, as in a directory added to `sys.path`, gets it now.

    Bytecode goes beside the copies too: Python takes two versions of one size and second for the same.
    """
    loader_class: Any = SourceFileLoader
    path_stats, get_data, set_data = loader_class.path_stats, loader_class.get_data, loader_class.set_data

    def redirect(loader: SourceFileLoader, path: str) -> str:
        if str(path).endswith(".pyc") and (copy := snapshot.copy_of(loader.path)):
            return os.path.join(os.path.dirname(copy), "__pycache__", os.path.basename(path))
        return snapshot.copy_of(path) or path

    def stats_of_copy(loader: SourceFileLoader, path: str) -> Any:
        is_ours = loader.name.partition(".")[0] == "torchrelay"  # As an editable install.
        if copy := None if is_ours else snapshot.add(path):
            snapshot.is_edited(path, copy)
        return path_stats(loader, copy or path)

    loader_class.path_stats = stats_of_copy
    loader_class.get_data = lambda loader, path: get_data(loader, redirect(loader, path))
    loader_class.set_data = lambda loader, path, *data, **options: set_data(
        loader, redirect(loader, path), *data, **options
    )


class _Finder(FileFinder):
    """Finds a directory's modules among their copies first, since they may have been moved or removed."""

    def __init__(self, path: str, mirror: str) -> None:
        super().__init__(path, *_LOADERS)
        self._mirror = mirror

    def find_spec(self, fullname: str, target: Any = None) -> ModuleSpec | None:
        found = super().find_spec(fullname, target)
        if found and isinstance(found.loader, ExtensionFileLoader):
            return found
        name = fullname.rpartition(".")[2]
        directory = os.path.join(self.path, name)
        for source, locations in ((f"{name}/__init__.py", [directory]), (f"{name}.py", None)):
            if os.path.isfile(os.path.join(self._mirror, source)):
                file = os.path.join(self.path, source)
                spec = ModuleSpec(fullname, SourceFileLoader(fullname, file), origin=file)
                spec.submodule_search_locations, spec.has_location = locations, True
                return spec
        if not found and os.path.isdir(os.path.join(self._mirror, name)):
            found = ModuleSpec(fullname, None)  # A part of a namespace package.
            found.submodule_search_locations = [directory]
        return found


def _redirect_finders(snapshot: SourceSnapshot) -> None:
    def finder_for(path: str) -> _Finder:
        mirror = snapshot.mirror(path)
        if not mirror or not os.path.isdir(mirror):
            raise ImportError("the job has no copy of this directory", path=path)
        return _Finder(path, mirror)

    sys.path_hooks.insert(0, finder_for)
    for path in [path for path in sys.path_importer_cache if snapshot.mirror(path)]:
        del sys.path_importer_cache[path]


def _redirect_script(snapshot: SourceSnapshot) -> None:
    """Run the copy of an edited script, which the interpreter would read past `open`.

    Given a path that has an importer, the interpreter puts it first in `sys.path` and calls runpy instead.
    """
    script = (getattr(sys, "argv", None) or [""])[0]
    try:
        copy = snapshot.add(script)
    except OSError:
        return  # The job's directory is full, or this process runs as a user who may not write there.
    if not copy:
        return
    file = os.path.join(os.getcwd(), script) if sys.version_info[:2] > (3, 8) else script
    if not snapshot.is_edited(file, copy):
        return
    import runpy

    def run_copy(*_: object) -> None:
        vars(runpy)["_run_module_as_main"] = run_module
        sys.path_importer_cache.pop(file, None)
        directory = os.path.dirname(os.path.realpath(file))
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [directory]
        main = vars(sys.modules["__main__"])
        main.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
        try:
            exec(compile(_read(copy), file, "exec", dont_inherit=True), main)
        except BaseException as error:
            _drop_frame(error)
            raise

    run_module = vars(runpy)["_run_module_as_main"]
    vars(runpy)["_run_module_as_main"] = run_copy
    sys.path_importer_cache[file] = FileFinder(file)


def _caller() -> str:
    """Return the name of the module that called the calling function. It is empty for the interpreter."""
    frame = sys._getframe(1).f_back
    return frame.f_globals.get("__name__", "") if frame else ""


def _drop_frame(error: BaseException) -> None:
    """Leave the catching frame out of the traceback. A bare `raise` honours this from Python 3.11."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def _read(file: str) -> bytes:
    with _open(file, "rb") as opened:
        return opened.read()


def _create(marker: str) -> bool:
    """Make an empty file, and return whether this call made it."""
    try:
        os.makedirs(os.path.dirname(marker), exist_ok=True)
        _open(marker, "xb").close()
    except OSError:
        return False
    return True
