"""`python -m lightning_mp.checkpoint.convert FOLDER FILE` turns a sharded checkpoint into an ordinary one."""

import argparse
import os
import pickle

from lightning_mp.checkpoint import folder, single


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m lightning_mp.checkpoint.convert", description=__doc__)
    parser.add_argument("folder", help="the sharded checkpoint: a path or an fsspec URL")
    parser.add_argument("file", help="the ordinary checkpoint to write, which must not exist yet")
    parser.add_argument("--trust", action="store_true", help="load with weights_only=False, which can run code")
    args = parser.parse_args()
    try:
        if not folder.is_folder(args.folder):
            raise FileNotFoundError(f"{args.folder} is no folder, so it is no sharded checkpoint.")
        if not single.is_local(args.file) or os.path.lexists(single.local_path(args.file)):
            raise FileExistsError(f"{args.file} must be a local path where there is no file yet.")
        single.save(folder.load(args.folder, weights_only=not args.trust, lazy=False), args.file)
    except pickle.UnpicklingError as error:
        parser.exit(1, f"{error}\nIf you trust this checkpoint, add --trust.\n")
    except (OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
