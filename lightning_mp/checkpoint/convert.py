"""The entry point of `python -m lightning_mp.checkpoint.convert`. No module imports it.

The command itself is `integrations/convert.py`, because it rebuilds strategies and plans, which are in higher packages.
"""

import runpy

if __name__ == "__main__":
    runpy.run_module("lightning_mp.integrations.convert", run_name="__main__")
