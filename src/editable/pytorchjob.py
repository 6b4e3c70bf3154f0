"""Lead `import kubeflow.pytorchjob` to the checkout, after `pip install --editable`.

The `kubeflow` SDK makes its directory a regular package, which hides the checkout's `src/kubeflow`. This file
is installed into that directory. After an ordinary install, the package beside it wins, and it never runs.
"""

import sys
from importlib import import_module
from pathlib import Path

import torchrelay

_CHECKOUT = Path(torchrelay.__file__).parents[1] / "kubeflow"
if not (_CHECKOUT / "pytorchjob" / "__init__.py").exists():
    raise ModuleNotFoundError(f"{_CHECKOUT} has no pytorchjob; install torchrelay again", name=__name__)
sys.modules["kubeflow"].__path__ = [str(_CHECKOUT), *sys.modules["kubeflow"].__path__]
del sys.modules[__name__]
import_module(__name__)
