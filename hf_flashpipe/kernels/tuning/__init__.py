"""Finds, on the card at hand, its fastest tiles and kernels."""
