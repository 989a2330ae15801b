"""Runs first in each Python that a test or tests/fake_cuda/run.py starts."""

import gc
import os
import sys

if "PYTEST_VERSION" in os.environ:
    gc.set_threshold(5_000_000)  # The process would otherwise spend a third of its time collecting garbage.

if "FAKE_CUDA_LIBRARY" in os.environ:
    sys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))
    import fake_cuda.install  # noqa: F401

    del sys.path[0]
