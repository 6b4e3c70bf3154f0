"""What `cp` makes of the archives that a job may send, and of a URL."""

import io
import tarfile

import fsspec
import pytest

from tests.e2e.projects import names_in
from torchrelay import TorchrelayError
from torchrelay.client.transfer.copy import Destination, download, unpack

FILE, FOLDER, LINK, HARD_LINK = tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE


def archive(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, kind, *link in (("top", FOLDER), *members):
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname, entry.mode, entry.size = kind, "".join(link), 0o6777, kind == FILE
            tar.addfile(entry, io.BytesIO(b"x"))
    return buffer.getvalue()


def copy(data, target):
    with Destination(str(target)) as destination:
        left_out = unpack(io.BytesIO(data), destination.staged)
        destination.commit("top")
    return left_out


@pytest.mark.parametrize(
    "members",
    [
        [("top/../../escaped", FILE)],
        [("/escaped", FILE)],
        [("top/stolen", HARD_LINK, "top/../../../private")],
        [("top/here", LINK, "."), ("top/here/up", LINK, "..")],
    ],
)
def test_a_member_that_lies_outside_leaves_nothing(tmp_path, members):
    (tmp_path / "private").touch()
    with pytest.raises(TorchrelayError, match="outside the copy"):
        copy(archive(("top/fine", FILE), *members), tmp_path / "copy")
    assert names_in(tmp_path) == ["private"]


def test_no_link_leads_outside_and_no_device_or_setuid_bit_arrives(tmp_path):
    data = archive(
        ("top/up", LINK, ".."),
        ("top/up/through", FILE),
        ("top/root", LINK, "/etc"),
        ("top/disk", tarfile.BLKTYPE),
        ("top/here", LINK, "."),
        ("top/around", LINK, "here/../elsewhere"),
    )
    assert copy(data, tmp_path / "copy") == ["up", "root", "disk"]
    assert names_in(tmp_path) == ["copy"]
    assert all(each.resolve().is_relative_to(tmp_path / "copy") for each in (tmp_path / "copy").iterdir())
    assert (tmp_path / "copy/up/through").stat().st_mode & 0o7100 == 0o100


@pytest.mark.parametrize("size", [0, 512, 1100, 1536, 2560, 3072])
def test_a_stream_that_stops_anywhere_leaves_nothing(tmp_path, size):
    with pytest.raises(tarfile.TarError):
        copy(archive(("top/a", FILE), ("top/b", FILE))[:size], tmp_path / "copy")
    assert names_in(tmp_path) == []


def test_a_second_copy_adds_to_the_first_or_changes_nothing(tmp_path):
    (tmp_path / "top").mkdir()
    (tmp_path / "top/mine").write_text("kept")
    (tmp_path / "top/away").symlink_to(tmp_path)
    copy(archive(("top/a", FILE)), tmp_path)
    with pytest.raises(TorchrelayError, match="away is in the way"):
        copy(archive(("top/b", FILE), ("top/away/c", FILE)), tmp_path)
    assert names_in(tmp_path / "top") == ["a", "away", "mine"]


def test_a_url_is_fetched_as_a_directory_or_a_file(tmp_path):
    root = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{root}/job/a/b": b"inner", f"{root}/job-2/c": b"another job's"})
    download(f"{root}/job", tmp_path / "folder")
    download(f"{root}/job/a/b", tmp_path / "file")
    assert [each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()] == [b"inner"] * 2
    with pytest.raises(TorchrelayError, match="there is no"):
        download(f"{root}/nothing", tmp_path / "nothing")
