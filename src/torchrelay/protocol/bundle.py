"""The zip file that carries the agent and `torchrelay.train` to a Python that has neither."""

from __future__ import annotations

import io
import zipfile
from functools import lru_cache
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_PARTS = ("protocol", "agent", "train")
_ENTRY_POINTS = {
    "__main__.py": "agent/__main__.py",
    "site/sitecustomize.py": "agent/rank/sitecustomize.py",
    "site/torchrelay_sources.py": "agent/rank/sources.py",
    "site/torchrelay_loopback.py": "agent/rank/loopback.py",
}


@lru_cache(maxsize=1)
def build() -> bytes:
    """Return the bundle. The same sources always give the same bytes."""
    sources = [
        _PACKAGE / "__init__.py",
        *(file for part in _PARTS for file in (_PACKAGE / part).rglob("*.py")),
    ]
    members = {f"torchrelay/{file.relative_to(_PACKAGE).as_posix()}": file for file in sources}
    for name, source in _ENTRY_POINTS.items():
        members[name] = members.pop(f"torchrelay/{source}")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, file in sorted(members.items()):
            member = zipfile.ZipInfo(name)  # Dated 1980.
            member.create_system, member.external_attr = 3, 0o644 << 16
            archive.writestr(member, file.read_bytes(), zipfile.ZIP_DEFLATED)
    return content.getvalue()
