from contextlib import ExitStack

import pytest

from tests.cli.history.browser import chromium, require_chromium
from tests.support.backends import LocalFixture
from tests.ui.driver import Tab, serving


@pytest.fixture
def dashboard():
    """Returns a function that starts `torchrelay ui` for a backend, and gives a tab on it and the server.

    The browser starts only then, so that it is in a cluster's network too.
    """
    require_chromium()
    with ExitStack() as stack:
        tabs = []

        def start(backend, *flags):
            server = stack.enter_context(serving(*flags))
            if not tabs:
                label = "local" if isinstance(backend, LocalFixture) else "cluster"
                tabs.append(Tab(stack.enter_context(chromium()), label))
            tabs[0].connect(server)
            return tabs[0], server

        yield start
