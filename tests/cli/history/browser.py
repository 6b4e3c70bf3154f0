"""Debian's Chromium, or any other on PATH, kept off the network, and checks that all pages share."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
]
HOSTILE = (
    "\"'></pre></title></style><script>document.title='ran'</script>"
    "<img src=bait.png onerror=alert(1)><a href=//bait.invalid>{{7*7}}&amp;"
)
FLAWS = """() => {
  const flaws = [], boxes = [], page = document.documentElement;
  if (page.scrollWidth > page.clientWidth) flaws.push(`scrolls sideways, to ${page.scrollWidth}`);
  const root = document.querySelector(':modal') || document.body;
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  for (let node; node = walker.nextNode();) {
    const parent = node.parentElement, text = node.data.trim(), range = new Range();
    if (!text || !parent.checkVisibility() || parent.closest('#toast, .readout')) continue;
    range.selectNode(node);
    const card = (parent.closest('.card') || page).getBoundingClientRect();
    const isCut = getComputedStyle(parent).textOverflow === 'ellipsis';
    const edge = isCut ? parent.getBoundingClientRect().right : Infinity;
    const frame = parent.closest('#lines, .records .gist, #first-error pre')?.getBoundingClientRect();
    for (const {left, right, top, bottom} of range.getClientRects()) {
      if (frame && (top < frame.top - 3 || bottom > frame.bottom + 3)) continue;  // Scrolled out of sight.
      const box = {left, right: Math.min(right, edge), top, bottom, text, node};
      if (box.left < card.left || box.right > card.right) flaws.push(`${text} sticks out`);
      boxes.push(box);
    }
  }
  boxes.sort((a, b) => a.top - b.top);
  boxes.forEach((a, index) => {
    for (let next = index + 1, b; (b = boxes[next]) && b.top < a.bottom - 3; next++)
      if (a.node !== b.node && Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1)
        flaws.push(`${a.text} overlaps ${b.text}`);
  });
  return flaws;
}"""


def require_chromium():
    if not CHROMIUM:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("there is no chromium on PATH")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        # Chromium's sandbox refuses to run as root.
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=_FLAGS, chromium_sandbox=os.geteuid() != 0
        )
        try:
            yield browser
        finally:
            browser.close()
