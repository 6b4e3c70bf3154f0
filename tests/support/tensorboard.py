"""Write scalars, and read them back from a job's TensorBoard."""

import json
import signal
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager

from tests.support import until
from tests.support.backends import TORCHRELAY

WRITE_SCALARS = """
import sys, time
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter
writer = EventFileWriter(sys.argv[1])
for step in range(3):
    summary = Summary(value=[Summary.Value(tag="loss", simple_value=8 >> step)])
    writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
writer.close()
"""


def scalars(url):
    try:
        with urllib.request.urlopen(f"{url}/data/plugin/scalars/scalars?run=.&tag=loss", timeout=5) as answer:
            return [point[1:] for point in json.load(answer)]
    except OSError:
        return None


@contextmanager
def forwarded_tensorboard():
    """Yield the URL that `torchrelay tensorboard train` prints, once its pod runs."""
    command = [TORCHRELAY, "tensorboard", "train", "--port=0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with ExitStack() as stack:

        def start():
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(process.kill)
            return (url := process.stdout.readline().strip()) and (url, process)

        url, process = until(start, "TensorBoard's pod to run")
        yield url
        if "localhost" in url:  # A local job's needs no forwarding.
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
        assert process.returncode == (130 if "localhost" in url else 0)
