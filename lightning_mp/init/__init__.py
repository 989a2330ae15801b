"""Deferred initialisation: a module is built on the meta device, and gets its values once it is sharded.

While the module is built, `building.py` turns its meta tensors into `Deferred` tensors (`tensor.py`), which append each
in-place call to an edit log (`edit_log.py`). An edit whose result is unknown, such as a copy from another meta tensor,
is logged as *lost*.

`materialise.py` then allocates each rank's shards, filled with a *blank* marker (`blanks.py`). It replays the edits in
their original order (`replay.py`), with the random numbers of an ordinary build (`streams.py`), and calls again each
initialiser that lost or skipped its work (`initialisers.py`). A tensor that still has blanks is an error. In a very
large model each rank draws random numbers only for its own shards (`drawing.py`).
"""
