"""The `ui` command."""

import html
import tempfile
import threading
import webbrowser
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from torchrelay.cli.arguments import add_all_namespaces_flag, connect, notifier, whole_number
from torchrelay.cli.commands.diagnose import with_backend_flags


def add_flags(parser: ArgumentParser) -> None:
    add_all_namespaces_flag(parser)
    parser.add_argument("--port", type=whole_number, default=0, help="default: any that is free")
    parser.add_argument("--open", action="store_true", help="open it in the default browser")


def execute(arguments: Namespace) -> None:
    from torchrelay.ui.dashboard import Dashboard
    from torchrelay.ui.queries import collect_note, notes_to
    from torchrelay.ui.server import serve

    def add_backend_flags(command: tuple[str, ...], namespace: str) -> tuple[str, ...]:
        chosen = {"namespace": namespace} if arguments.all_namespaces else {}
        return with_backend_flags(command, Namespace(**vars(arguments) | chosen))

    def announce(url: str) -> None:
        print(url, flush=True)
        notify("the dashboard runs until Ctrl-C; whoever has its address can act as you")
        if arguments.open:
            _open_in_browser(url, Path(cleanup.enter_context(tempfile.TemporaryDirectory())))

    notify = notifier(arguments)
    with ExitStack() as cleanup, notes_to(notify):
        client = connect(arguments, notify=collect_note)
        dashboard = Dashboard(client, all_namespaces=arguments.all_namespaces, add_flags=add_backend_flags)
        serve(dashboard, arguments.port, announce)


def _open_in_browser(url: str, private_folder: Path) -> None:
    """Open a file that redirects to the URL. Other users could read the token in a browser's arguments."""
    file = private_folder / "torchrelay.html"
    file.write_text(f'<meta http-equiv="refresh" content="0; url={html.escape(url)}">')
    threading.Thread(target=webbrowser.open, args=(file.as_uri(),), daemon=True).start()
