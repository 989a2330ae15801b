"""Decides how each layer is sharded. A plan affects speed and memory, never a result.

`discovery` lists a module's layers. `dry_run` runs a step without values while `tracer` records a `Trace`. `flow` finds
the features that must stay on one rank, `regions` pairs column layers with row layers, and `planner` chooses the
cheapest cuts and returns a `Plan`.
"""
