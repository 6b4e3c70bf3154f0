"""The operator, acting only in namespaces with a given prefix, so that a worker's tests can share it.

Other namespaces belong to tests that start their own operator, or need none to run.
"""

import os

from torchrelay.cli import start
from torchrelay.operator.reconciler import Reconciler

real_reconcile = Reconciler._reconcile


async def reconcile_if_shared(self, key):
    if key.namespace.startswith(os.environ["SHARED_NAMESPACE_PREFIX"]):
        await real_reconcile(self, key)


if __name__ == "__main__":
    Reconciler._reconcile = reconcile_if_shared
    start()
