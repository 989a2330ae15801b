"""Converts a sharded checkpoint to a single file, and migrates the objects that earlier releases have pickled."""

import argparse
import os
import pickle
from collections.abc import Sequence
from typing import Any

import fsspec
import torch

from lightning_mp.checkpoint import errors, folder, single
from lightning_mp.integrations import migration


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m lightning_mp.checkpoint.convert", description=__doc__)
    parser.add_argument("old", help="a sharded checkpoint or any file from torch.save, as a path or an fsspec URL")
    parser.add_argument("new", help="the file to write, which must not exist yet")
    parser.add_argument("--trust", action="store_true", help="load with weights_only=False, which can run code")
    args = parser.parse_args(arguments)
    try:
        if not single.is_local(args.new) or os.path.lexists(single.local_path(args.new)):
            raise FileExistsError(f"{args.new} must be a local path where there is no file yet.")
        with migration.reading_old_pickles():
            single.save(_load(args.old, weights_only=not args.trust), args.new)
    except pickle.UnpicklingError as error:
        parser.exit(1, f"{error}\n" if args.trust else f"{error}\nIf you trust this checkpoint, add --trust.\n")
    except (ImportError, AttributeError) as error:
        parser.exit(1, f"Cannot load {args.old}: {error}. The modules of its classes must be on PYTHONPATH.\n")
    except pickle.PicklingError as error:
        parser.exit(1, f"{args.old} holds an object that cannot be migrated, so nothing is written. {error}\n")
    except (OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"{error}\n")


def _load(path: str, weights_only: bool) -> Any:
    if folder.is_folder(path):
        return folder.load(path, weights_only=weights_only, lazy=False)
    with errors.reading_file(path), fsspec.open(path, "rb") as file:
        return torch.load(file, map_location="cpu", weights_only=weights_only)


if __name__ == "__main__":
    main()
