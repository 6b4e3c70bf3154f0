"""Which paths in a local pod's command are mapped."""

import pytest

from torchrelay.plan.layout import Layout

LAYOUT = Layout(
    "/pod",
    code="/pod/code",
    moved={"/root/code": "/pod/code", "/etc/app/a.json": "/c/a.json"},
    moved_alone={"/etc/app": "/c"},
)


@pytest.mark.parametrize(
    ("text", "mapped"),
    [
        ("python /root/code/x.py --in=/root/code", "python /pod/code/x.py --in=/pod/code"),
        ("a:/root/code:'/root/code/'", "a:/pod/code:'/pod/code/'"),
        ("cat /etc/app/a.json /etc/app /etc/app/", "cat /c/a.json /c /c/"),
    ],
)
def test_a_whole_path_is_mapped(text, mapped):
    assert LAYOUT.relocate(text, "pytorch") == mapped


@pytest.mark.parametrize(
    "text",
    [
        "/root/code2",
        "/root/code.py",
        "/mnt/root/code",
        "./root/code",
        "http://h/root/code",
        "/etc/app/b",
        "/etc/app/a.json5",
    ],
)
def test_a_part_of_another_path_is_not(text):
    assert LAYOUT.relocate(text, "pytorch") == text


def test_a_sync_source_stays_as_it_is():
    assert [LAYOUT.relocate(text, "init-code") for text in ("/code", "h:/root/code")] == [
        "/pod/code",
        "h:/root/code",
    ]
