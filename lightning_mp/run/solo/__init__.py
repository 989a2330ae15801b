"""Lets code such as `if trainer.is_global_zero: model.generate(...)` use a sharded model on one rank.

`gate.py` finds out by a `roll_call.py` whether a call is made by all ranks or by some. A rank that runs a call by
itself is *solo*: it fetches full tensors (`reader.py`) by name (`names.py`), and the others send their shards
(`requests.py`).
"""

CALLS_USER_CODE = False  # Modules here that call the user's code set it themselves.
