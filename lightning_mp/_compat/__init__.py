"""Holds the private names of torch and Lightning, the patches, and what differs between releases and systems.

It imports no other part of the package. Only `_compat.trainer` imports Lightning.
"""

CALLS_USER_CODE = True  # See `tensor/compiled/recording.py`.
