"""Algorithms that cut a chain of layers into stages."""
