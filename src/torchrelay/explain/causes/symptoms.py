"""Recognise common faults in a program's output, and give the fix for each."""

import re
import shlex
from collections.abc import Sequence

from torchrelay.explain import diagnosis as kinds
from torchrelay.explain.diagnosis import Finding
from torchrelay.explain.facts import Facts
from torchrelay.model import left_out
from torchrelay.model.safe_text import lines_of, quoted

_SHARED_MEMORY = re.compile(
    r"[Bb]us error|SIGBUS|out of shared memory|unable to allocate shared memory"
    r"|unable to (write to|resize) file </torch_|unable to mmap \d+ bytes from file </torch_"
    r"|[Ee]rror while (creating|attaching to) shared memory segment"
)
_GPU_MEMORY = re.compile(r"(CUDA|HIP|MPS backend|XPU)( error:)? out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_ERROR = re.compile(r"(\[rank\d+]: )?([\w.]*(Error|Exception)\b.*|(fatal|error|ERROR|rsync error): .*)")
_MISSING = re.compile(r"(?i)no such file|not ?found|no module named|(can't|cannot|couldn't) (open|find)")
_NAME = re.compile(r"""'([^']+)'(?!\w)|"([^"]+)"|([^\s'":,]*[./][^\s'":,]*\w)""")
_LIBRARY = re.compile(r"/(site-packages|dist-packages|lib/python[\d.]+|torchrelay\.zip)/|^<")
_SHOWN_LINES = 3
_SHIPPING_RULE = "What git ignores, credentials and links to other places are left out"


def recognise(facts: Facts, *texts: str) -> Finding | None:
    """Recognise a lack of shared memory, GPU memory or a file. Each looks like any crash, but has a fix."""
    if finding := shared_memory(facts, *texts) or _not_shipped(facts, *texts):
        return finding
    # Only as the last error: a search for the largest batch catches many.
    if found := [error for error in map(last_error, texts) if _GPU_MEMORY.search(error)]:
        advice = "lower the batch of each rank, and keep the total with accumulation or more --workers"
        return Finding(kinds.GPU_OUT_OF_MEMORY, "it ran out of GPU memory", quoted(found[-1:]), advice)
    return None


def _not_shipped(facts: Facts, *texts: str) -> Finding | None:
    """Recognise an error that names a file or a module which `run` left out."""
    if left_out.ANNOTATION not in facts.job.annotations:
        return None
    home = facts.job.chief.role.main_container.get("workingDir", "").rstrip("/")
    errors = (last_error(text) or "".join(lines_of(text)[-1:]) for text in texts)
    for error in filter(_MISSING.search, errors):
        names = ["".join(each) for each in _NAME.findall(error)]
        if "No module named" in error:
            names = [name.replace(".", "/") + suffix for name in names[-1:] for suffix in (".py", "")]
        for name in names:
            if path := left_out.find(facts.job.annotations, name.removeprefix(f"{home}/")):
                advice = (
                    f"add --include {shlex.quote(path)}, or mount data with --data and keys with --secret"
                )
                cause = f"{path} was left out of the shipped files"
                return Finding(
                    kinds.NOT_SHIPPED, cause, (*quoted([error]), _SHIPPING_RULE), advice, subject=path
                )
    return None


def out_of_memory(facts: Facts, container: str = "") -> Finding:
    limit = (
        facts.container_spec(container or facts.main_name)
        .get("resources", {})
        .get("limits", {})
        .get("memory")
    )
    if limit is None or facts.local:
        evidence = "No limit holds it, so the machine itself ran short"
    else:
        evidence = f"Container {container} is limited to {limit}, which includes what is in /dev/shm"
    more = "end other programs" if facts.local else "start it again with more --memory"
    advice = f"{more}, or use fewer DataLoader workers"
    return Finding(kinds.OUT_OF_MEMORY, "it ran out of memory", (evidence,), advice)


def last_error(output: str) -> str:
    """Return the last error line, skipping torchrun's ChildFailedError, which names no cause."""
    errors = (_ERROR.fullmatch(line) for line in reversed(lines_of(output)))
    return next((each[2] for each in errors if each and "ChildFailedError" not in each[2]), "")


def last_lines(output: str) -> tuple[str, ...]:
    """Return the few lines that end with the last error, or else the end of the output."""
    lines, error = lines_of(output), last_error(output)
    end = max((at + 1 for at, line in enumerate(lines) if line.endswith(error)), default=0)
    return quoted(lines[:end][-_SHOWN_LINES:])


def relevant_frames(frames: Sequence[str]) -> tuple[str, ...]:
    """Return the script's own last frames and the innermost frame, from a stack that is outermost first."""
    own = [each for each in frames[:-1] if not _LIBRARY.search(each)] or list(frames[:-1])
    return quoted([*own[1 - _SHOWN_LINES :], *frames[-1:]])


def shared_memory(facts: Facts, *texts: str) -> Finding | None:
    """Recognise a full /dev/shm. A DataLoader worker may only log it, and leave its rank hanging."""
    found = [line for text in texts for line in lines_of(text) if _SHARED_MEMORY.search(line)]
    if not found:
        return None
    mounts = facts.container_spec(facts.main_name).get("volumeMounts", ())
    names = {each["name"] for each in mounts if each["mountPath"].rstrip("/") == "/dev/shm"}
    volume = next((each for each in facts.spec.get("volumes", ()) if each["name"] in names), None)
    if facts.local or facts.spec.get("hostIPC"):
        size, advice = "It shares the machine's /dev/shm", "make room in /dev/shm"
    elif volume or facts.job.supervised:
        limit = (volume or {}).get("emptyDir", {}).get("sizeLimit")
        size = f"Its /dev/shm holds {limit}" if limit else ""
        advice = "start it again with a larger --share-memory"
    else:
        size = "Its /dev/shm is the runtime's own, mostly of 64Mi"
        advice = "mount an emptyDir of medium Memory at /dev/shm, as --share-memory does"
    advice += ", or lower the DataLoader's num_workers, prefetch_factor or batch_size"
    return Finding(kinds.SHARED_MEMORY, "it ran out of shared memory", (*quoted(found[-1:]), size), advice)
