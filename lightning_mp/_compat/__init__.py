"""Every private name of torch and Lightning, every patch with its undo, and what differs between releases and systems.

It imports no other part of the package. Only `_compat.trainer` imports Lightning.
"""
