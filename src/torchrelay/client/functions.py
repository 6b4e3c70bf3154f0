"""Make a job's script from a Python function, which may come from a notebook."""

import io
import pickle
import sys
import zipfile
from collections.abc import Callable, Sequence
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from pathlib import Path

import cloudpickle

from torchrelay.jobspec import volumes
from torchrelay.jobspec.arena import digest
from torchrelay.jobspec.builder import ScriptJobBuilder
from torchrelay.jobspec.checks import MAX_CONFIG_BYTES
from torchrelay.jobspec.options import ConfigFile
from torchrelay.model.errors import TorchrelayError
from torchrelay.model.units import readable_size

# A function is pickled as bytecode, which differs between versions of Python.
_SCRIPT = """\
import os, pickle, sys, zipfile

if __name__ == "__main__":
    if sys.version_info[:2] != {version}:
        sys.exit(
            "torchrelay: the function is from Python %d.%d, and this is %d.%d; use an image with the same "
            "version, or run a script" % ({version} + sys.version_info[:2])
        )
    archive = os.path.join(os.path.dirname(__file__), "call.zip")
    sys.path[:0] = [archive, os.getcwd()]
    with zipfile.ZipFile(archive) as files:
        function, arguments = pickle.loads(files.read("call.pickle"))
    function(*arguments)
"""


def builder_for_call(function: Callable[..., object], arguments: Sequence[object]) -> ScriptJobBuilder:
    """Return the builder of a job whose ranks call `function`. The job brings its own cloudpickle."""
    name = getattr(getattr(function, "func", function), "__name__", "function")
    if any(each(function) for each in (isgeneratorfunction, iscoroutinefunction, isasyncgenfunction)):
        raise TorchrelayError(f"a call of {name} would not run its body, as it yields or is async; wrap it")
    try:
        pickled = cloudpickle.dumps((function, tuple(arguments)))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise TorchrelayError(
            f"{name} uses something that cannot be pickled ({error}); create that inside the function"
        ) from error
    buffer, script = io.BytesIO(), _SCRIPT.format(version=tuple(sys.version_info[:2])).encode()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("call.pickle", pickled)
        for file in Path(cloudpickle.__file__).parent.glob("*.py"):
            archive.writestr(f"cloudpickle/{file.name}", file.read_bytes())
    if buffer.tell() + len(script) > MAX_CONFIG_BYTES:
        raise TorchrelayError(
            f"{name} takes {readable_size(len(pickled))} with its arguments and the variables that it uses, "
            f"and the limit is {MAX_CONFIG_BYTES >> 20} MiB; create or load the model and the data inside it"
        )
    # A kubelet caches by name.
    directory = f"{volumes.FUNCTION_DIR}/{digest(buffer.getvalue())[:10]}"
    contents = {"call.py": script, "call.zip": buffer.getvalue()}
    files = [ConfigFile(file, f"{directory}/{file}", content) for file, content in contents.items()]
    return ScriptJobBuilder(["python", files[0].target], name, files=files)
