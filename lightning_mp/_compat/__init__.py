"""Whatever differs between versions of torch, operating systems and ways of installing. It imports no other part."""
