"""Cost models, the cut into stages and the deal into micro-batches. Imports no torch."""
