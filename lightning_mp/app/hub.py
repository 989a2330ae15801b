"""Downloads a model from the Hugging Face hub, with few requests however many ranks a job has."""

import os
from collections.abc import Sequence
from pathlib import Path

from lightning_mp.app.peers import Peers


def fetch(peers: Peers, name: str, choices: Sequence[list[str]], revision: str | None = None) -> Path:
    """Downloads files of a model on all peers, and returns this node's snapshot folder, named after the revision.

    It takes the first list of file patterns in `choices` that matches a file. Rank 0 downloads first, so the nodes that
    share its cache need not ask the hub at all. On each other node, one process downloads the same files.
    """
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    def download(patterns: list[str], revision: str | None) -> Path:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))

    def on_first_node() -> tuple[str, list[str]]:
        for patterns in choices:
            folder = download(patterns, revision)
            if files := sorted(file.name for pattern in patterns for file in folder.glob(pattern)):
                return folder.name, files
        raise FileNotFoundError(f"it has no {' or '.join(patterns[0] for patterns in choices)}")

    commit, files = peers.once(on_first_node)

    def on_this_node() -> str:
        cached = [try_to_load_from_cache(name, file, revision=commit) for file in files]
        if all(isinstance(path, str) for path in cached):
            return os.path.dirname(str(cached[0]))
        folder = download(files, revision)  # Without a revision the cache records the newest, for offline use.
        return str(folder if folder.name == commit else download(files, commit))

    return Path(peers.once_on_each_node(on_this_node)[peers.node])
