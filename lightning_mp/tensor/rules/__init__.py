"""The calls that can run on local shards, by family. `descriptions.py` shows how to write a rule.

Importing a module registers its rules, so `tensor/dispatch.py` imports them all.
"""
