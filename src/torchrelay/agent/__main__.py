"""The bundle's entry point. `protocol.launch` lists its verbs, except those of the agent's helpers."""

import os
import sys


def main() -> None:
    bundle, *usual_path = sys.path
    # PYTHONPATH may name the project's directory, and a json.py there is not ours to import.
    library = os.__file__.rpartition("/")[0]
    sys.path[:] = [bundle, library, *(entry for entry in usual_path if entry.endswith("lib-dynload"))]
    sys.path += usual_path
    verb, *arguments = sys.argv[1:] or [""]
    if verb == "supervise" and len(arguments) > 1:
        from torchrelay.agent.startup import supervise
        from torchrelay.protocol.launch import ARGUMENT_PREFIX

        settings, *command = (
            os.environ.pop(word, word) if word.startswith(ARGUMENT_PREFIX) else word for word in arguments
        )
        supervise(bundle, settings, command)
    elif verb == "template":
        from torchrelay.agent.forkserver.server import serve

        serve(int(arguments[0]), usual_path)
    elif verb == "fetch" and len(arguments) == 2:
        from torchrelay.agent.file_fetch import fetch

        fetch(*arguments)
    elif verb == "receive-logs" and len(arguments) == 1:
        from torchrelay.agent.logs.tensorboard import receive

        receive(bundle, arguments[0])
    elif verb == "stacks" and len(arguments) == 1:
        from torchrelay.agent.rank_commands import print_stacks

        print_stacks(arguments[0])
    elif verb == "pulse" and len(arguments) == 1:
        from torchrelay.agent.rank_commands import print_rank_status

        print_rank_status(arguments[0])
    elif verb == "strike" and len(arguments) == 3 and arguments[2] in ("SIGKILL", "SIGSTOP", "SIGCONT"):
        from torchrelay.agent.rank_commands import inject_fault

        inject_fault(*arguments)
    elif verb == "debug" and len(arguments) == 2:
        from torchrelay.agent.debug_relay import relay

        relay(*arguments)
    elif verb in ("results", "results-fetched") and len(arguments) == 1:
        from torchrelay.agent.results import confirm_fetched, send_offered

        (send_offered if verb == "results" else confirm_fetched)(arguments[0])
    else:
        asks = "stacks SCRATCH | pulse SCRATCH | debug SCRATCH RANK | strike SCRATCH ATTEMPT SIGNAL"
        sys.exit(f"usage: python {bundle} supervise SETTINGS COMMAND... | {asks}")


if __name__ == "__main__":
    main()
