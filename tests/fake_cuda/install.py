"""Importing this file, before torch, gives the process the stand-in device."""

import ctypes
import os
import sys

if "torch" in sys.modules:
    raise ImportError("The stand-in CUDA device must be installed before torch is imported. Use fake_cuda/run.py.")

# torch looks for a device's hooks once, while it is imported.
library = ctypes.CDLL(os.environ["FAKE_CUDA_LIBRARY"], ctypes.RTLD_GLOBAL)

from fake_cuda import cards, kernels, log, nccl, storage, streams  # noqa: E402

log.listen_to(library)
cards.install(library)
streams.install()
storage.install()
kernels.install()
nccl.install()
