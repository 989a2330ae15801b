"""Runs a command, and every Python process that it starts, with the stand-in CUDA device.

    python tests/fake_cuda/run.py python train.py

Both must be the same Python. FAKE_CUDA_CARDS sets the number of cards (4), and FAKE_CUDA_MEMORY the bytes on each.
"""

import os
import sys

from build import Unavailable, environment

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        os.execvpe(sys.argv[1], sys.argv[1:], environment())
    except (Unavailable, FileNotFoundError) as error:
        sys.exit(f"Cannot run {sys.argv[1]}: {error}")
