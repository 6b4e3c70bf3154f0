"""`python -m torchrelay.agent FD`, where FD is a socket to whoever directs the agent."""

import socket
import sys

from torchrelay.agent.serve import serve

if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
