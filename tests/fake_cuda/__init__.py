"""A stand-in CUDA device for torch's CPU build. docs/architecture.md says what it checks and how tests use it.

Importing this package changes nothing. `install.py` adds the device, and must run before torch is imported.
"""
