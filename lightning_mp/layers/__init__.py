"""The sharded layers, and the ways in which a module becomes sharded and whole again."""
