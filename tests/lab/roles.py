"""The entry point of the lab's own background processes; see `sandbox.spawn_role`."""

import argparse
import os
import threading
from pathlib import Path

from . import control_plane, node
from .cluster import Cluster
from .processes import reap_forever, wait_for_exit
from .state import State


def exit_with(owner):
    wait_for_exit(owner)
    os._exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--owner", type=int, help="an inherited pidfd")
    parser.add_argument("folder", type=Path)
    parser.add_argument("role", choices=["control", "node", "janitor"])
    parser.add_argument("arguments", nargs="*")
    args = parser.parse_args()
    state = State(args.folder)

    if args.role == "janitor":
        wait_for_exit(args.owner)
        Cluster(state.folder).down()
        return
    # Each sandbox watches the owner itself, so that none depends on the janitor surviving.
    if args.owner is not None:
        threading.Thread(target=exit_with, args=[args.owner], daemon=True).start()
    if args.role == "control":
        control_plane.start(state)
        (state / "ready").touch()
    else:
        node.start(state, *args.arguments)
    reap_forever()


if __name__ == "__main__":
    main()
