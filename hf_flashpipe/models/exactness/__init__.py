"""Finds how a model can be cut, and checks on a tiny copy that the cut is exact."""
