"""Points to the migration command when a checkpoint holds objects that an earlier release has pickled."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# How torch's restricted unpickler and Python's own report an internal module path. Today's pickles name none.
_INTERNAL_PATH = re.compile(r"(GLOBAL |module (named )?')lightning_mp\.(?!app\.)[a-z_]")


@contextmanager
def suggesting_migration(path: Any) -> Iterator[None]:
    try:
        yield
    except (pickle.UnpicklingError, ImportError, AttributeError, RuntimeError) as error:
        if not _INTERNAL_PATH.search(str(error)):
            raise
        raise pickle.UnpicklingError(
            f"{path} holds objects that an earlier release of lightning_mp has pickled. Migrate it with "
            f"`python -m lightning_mp.checkpoint.convert {path} NEW_FILE --trust`, and load the new file."
        ) from error
