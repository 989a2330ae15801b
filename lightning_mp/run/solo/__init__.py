"""Code that some ranks run and others do not. `gate.py` tells it from code that all run, and the others serve it."""
