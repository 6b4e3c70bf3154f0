"""One flat network: the control plane at 10.88.0.1, node N at 10.88.N.1 and its pods at 10.88.N.2 and up."""

from . import tools
from .processes import run

SUBNET = "10.88.0.0/16"
SERVICES = "10.96.0.0/16"
GATEWAY = "10.88.0.1"
API_SERVER = f"https://{GATEWAY}:6443"
REGISTRY_PORT = 5000
SWITCH = "lan"
MAX_NODES = 254


def address(number, host=1):
    return f"10.88.{number}.{host}"


def ip(*arguments, check=True):
    return run(tools.find("ip"), *arguments, check=check)


def add_bridge(name, number):
    # A bridge otherwise takes the MAC of one of its ports, and each reboot would leave stale ARP entries.
    ip("link", "add", name, "address", f"02:00:0a:58:{number:02x}:01", "type", "bridge")
    ip("address", "add", f"{address(number)}/16", "dev", name)
    ip("link", "set", name, "up")
    ip("link", "set", "lo", "up")
