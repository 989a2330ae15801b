"""The private parts of Lightning, and its patches. They serve both of its namespaces."""
