"""Drive a cluster by hand. It runs from `up` until `down`.

LAB_STATE names the folder for its state and logs, one per cluster; LAB_TOOLS the folder for its binaries.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

from . import tools
from .cluster import Cluster
from .processes import LabError
from .sandbox import CHECKOUT


def install(cluster, args):
    tools.install()
    print(f"lab: the tools are in {tools.FOLDER}")


def up(cluster, args):
    cluster.up(nodes=args.nodes, python=args.python, mounts=[CHECKOUT, *args.mount])
    print(f"lab: up with {args.nodes} nodes; state and logs are in {cluster.folder}")


def run(cluster, args):
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on.
    with cluster.network():
        try:
            os.execvpe(args.program, [args.program, *args.arguments], {**os.environ, **cluster.env})
        except OSError as error:
            raise LabError(f"cannot run {args.program}: {error.strerror}") from error


def image(cluster, args):
    cluster.image(args.name, *args.entrypoint)


def down(cluster, args):
    cluster.down()


def act_on_node(cluster, args):
    getattr(cluster, args.verb)(args.node)


def build_parser():
    parser = argparse.ArgumentParser(prog="python -m tests.lab", description=__doc__)
    verbs = parser.add_subparsers(dest="verb", required=True)

    def verb(name, action, summary):
        subparser = verbs.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(action=action)
        return subparser

    verb("install", install, "install the tools that are missing")

    options = verb("up", up, "start a cluster, replacing the one that is up")
    options.add_argument("--nodes", type=int, default=2, help="0 gives the control plane alone (default: 2)")
    options.add_argument("--python", default=sys.executable, help="the Python that containers get")
    options.add_argument(
        "--mount", action="append", default=[], help="a folder besides the checkout to share"
    )

    options = verb("run", run, "run a command in the cluster's network, with KUBECONFIG set")
    options.add_argument("program")
    options.add_argument("arguments", nargs=argparse.REMAINDER)

    options = verb("image", image, "publish an image with an entry point")
    options.add_argument("name")
    options.add_argument("entrypoint", nargs=argparse.REMAINDER)

    verb("kill", act_on_node, "kill a node and its pods at once").add_argument("node")
    verb("boot", act_on_node, "start a node with an empty disk").add_argument("node")
    verb("partition", act_on_node, "cut a node off from the network").add_argument("node")
    verb("heal", act_on_node, "end a node's partition").add_argument("node")
    verb("down", down, "remove the cluster")
    return parser


def main():
    args = build_parser().parse_args()
    folder = Path(os.environ.get("LAB_STATE") or tools.USER_CACHE / "torchrelay-lab-state")
    cluster = Cluster(folder)
    try:
        if args.action not in (install, up, down) and not cluster.kubeconfig.exists():
            raise LabError(f"no cluster is up in {folder}; start one with `python -m tests.lab up`")
        args.action(cluster, args)
    except LabError as error:
        sys.exit(f"lab: {error}")


if __name__ == "__main__":
    main()
