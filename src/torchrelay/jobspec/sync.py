"""The init container that fetches a job's code, by git or by rsync."""

import re
from collections.abc import Iterator
from pathlib import Path

from torchrelay.dialects.expansion import literal
from torchrelay.jobspec.arena import SYNC_ROOT
from torchrelay.jobspec.options import JobOptions

GIT_IMAGE = "registry.k8s.io/git-sync/git-sync:v4.4.0"
RSYNC_IMAGE = "docker.io/library/alpine:3.21"

# rsync's makers publish no image.
_RSYNC_SCRIPT = 'command -v rsync >/dev/null || apk add --no-cache rsync openssh-client; exec rsync "$@"'
_WORD = r"[^-\s][^\s:]*"
_NUMBER = (r"[0-9]+", "a whole number")
_GIT_VARIABLES = {
    "GIT_SYNC_BRANCH": (_WORD, "a branch or tag"),
    "GIT_SYNC_REV": (_WORD, "a tag or commit"),
    "GIT_SYNC_DEPTH": _NUMBER,
    "GIT_SYNC_SUBMODULES": ("recursive|shallow|off", "recursive, shallow or off"),
    "GIT_SYNC_DEST": (r"(?!\.\.?$)[^/]+", "a directory's name"),
    "GIT_SYNC_USERNAME": (r".+", "one line"),
    "GIT_SYNC_PASSWORD": (r".+", "one line"),
    "GIT_SYNC_SSH": ("true|false", "true or false"),
    "GIT_SYNC_TIMEOUT": _NUMBER,
    "GIT_SYNC_MAX_SYNC_FAILURES": (r"-1|[0-9]+", "a whole number, or -1"),
    "GIT_SYNC_WAIT": (r"[0-9]+(\.[0-9]+)?", "a number of seconds"),
    "GIT_SYNC_PERMISSIONS": (r"[0-7]{3,4}", "an octal mode"),
}
"""The variables that the default container honours, each with a pattern and its description."""


def git_command() -> list[str]:
    script = Path(__file__).with_name("git_sync.sh").read_text()
    code = "".join(line for line in script.splitlines(True) if not line.lstrip().startswith("#"))
    return ["sh", "-c", literal(code)]


def sync_command(options: JobOptions) -> list[str] | None:
    """Return the init container's command, or None for a user's git-sync image, which has an entry point."""
    if options.sync_mode == "git":
        return None if options.sync_image else git_command()
    source = options.sync_source
    # A remote shell would otherwise interpret the path.
    protection = ["--protect-args"] if re.match(r"[^/:]+:(?!:|//)", source) else []
    program = ["rsync"] if options.sync_image else ["sh", "-c", _RSYNC_SCRIPT, "rsync"]
    return [*program, "-avP", *protection, "--", literal(source), SYNC_ROOT]


def sync_variables(options: JobOptions) -> dict[str, str]:
    if options.sync_mode != "git":
        return {}
    last_segment = re.split("[/:]", options.sync_source.removesuffix("/").removesuffix("/.git"))[-1]
    return {
        "GIT_SYNC_REPO": options.sync_source,
        "GIT_SYNC_DEST": dict(options.env).get("GIT_SYNC_DEST") or last_segment.partition(".git")[0],
        "GIT_SYNC_ROOT": SYNC_ROOT,
        "GIT_SYNC_ONE_TIME": "true",
    }


def sync_problems(options: JobOptions) -> Iterator[tuple[str, str]]:
    mode, source = options.sync_mode, options.sync_source
    if not mode:
        for flag, value in (("--sync-source", source), ("--sync-image", options.sync_image)):
            if value:
                yield flag, "does nothing without --sync-mode; add --sync-mode=git or --sync-mode=rsync"
    elif mode not in ("git", "rsync"):
        yield "--sync-mode", f"{mode!r} is unknown; use git or rsync"
    elif not source:
        yield "--sync-source", "is missing; give the address of the code"
    elif not source.isprintable() or re.match(r"\s|(\w+://)?([^/]*@)?\[?-", source):
        yield "--sync-source", f"{source!r} could be read as an option; give an address or a path"
    elif mode == "git" and re.match(r"[\w+.-]+::", source):
        yield "--sync-source", f"{source!r} names a helper program; give an http, ssh or git address"
    elif mode == "git":
        yield from _git_problems(options)


def ignored_variables(options: JobOptions) -> list[str]:
    """Return the user's git-sync variables that the default container ignores."""
    if options.sync_mode != "git" or options.sync_image:
        return []
    known = _GIT_VARIABLES | sync_variables(options)
    return [name for name, _ in options.env if name.startswith("GIT_SYNC_") and name not in known]


def _git_problems(options: JobOptions) -> Iterator[tuple[str, str]]:
    ours, users = sync_variables(options), dict(options.env)
    if "GIT_SYNC_DEST" not in users and ours["GIT_SYNC_DEST"] in ("", ".", ".."):
        yield "--sync-source", "ends in no repository's name; add --env GIT_SYNC_DEST=NAME"
    for name, value in users.items():
        if ours.get(name, value) != value and value:
            yield "--env", f"{name} is set by --sync-mode; drop it"
        elif value and name in _GIT_VARIABLES and not re.fullmatch(_GIT_VARIABLES[name][0], value):
            yield "--env", f"{name} must be {_GIT_VARIABLES[name][1]}; correct it"
