"""Starts the `lightning-mp` command, which is the only part of the package that needs Hydra."""

import importlib.util
import sys


def main() -> None:
    if importlib.util.find_spec("hydra") is None:
        sys.exit("lightning-mp: the command needs Hydra. Install it with `pip install hydra-core`.")
    from lightning_mp.app import main as app

    app.main()


if __name__ == "__main__":
    main()
