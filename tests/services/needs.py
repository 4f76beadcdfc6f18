"""What these tests need beyond `make test`."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}{os.pathsep}/usr/sbin"


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def require_modules(*names):
    if absent := [name for name in names if importlib.util.find_spec(name) is None]:
        unavailable(f"needs {' and '.join(absent)}, from the `services` extra")
