"""The calls that can run on slices, by family. Importing a module registers its rules."""
