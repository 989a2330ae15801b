"""Runs first in each Python that a test starts, which would spend a third of its time collecting garbage."""

import gc

gc.set_threshold(100_000)
