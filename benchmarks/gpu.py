"""Checks lightning_mp on this machine's GPUs against one device, measures it, and writes a report.

It needs no installation and no network. Ranks that share a card show that results are right, not how fast they come.
The timed rank of eight has torch's fake process group for peers, so its time leaves out all communication. A step that
fails, crashes or hangs does not stop the others. To add one, write a function with `@step` in gpu_check/comparisons.py.
"""

import argparse
import os
import signal
import sys
import time
import traceback
from pathlib import Path

from gpu_check.report import CHECKOUT, Report, Row

sys.path.insert(0, str(CHECKOUT))

LIMIT = 535  # seconds, after which the system ends this process wherever it is stuck
STEPS_LIMIT = 515


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the steps whose name or grid holds one of these words")
    parser.add_argument("--cpu", action="store_true", help="run the same steps, small, without a GPU")
    parser.add_argument("--report", type=Path, default=CHECKOUT / "gpu-report.md", help="default: %(default)s")
    arguments = parser.parse_args()

    deadline = time.monotonic() + STEPS_LIMIT
    signal.alarm(LIMIT)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the ranks are ended too
    try:
        report = Report(arguments.report)
    except OSError as error:
        parser.error(f"The report cannot be written: {error}")
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1", NVIDIA_TF32_OVERRIDE="0")
    if arguments.cpu:  # its ranks are forked, so no import may start CUDA
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    try:
        from gpu_check import catalogue, runner  # only now, so that a broken installation gets a report too

        runner.run(catalogue.select(arguments.words), runner.count_cards(arguments.cpu), report, deadline)
    except Exception as error:
        report.add(Row("the check itself", "", "FAILED", result=str(error), details=traceback.format_exc()))
    report.finish()
    print(f"{report.text}\nThis report is in {arguments.report}", flush=True)
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
