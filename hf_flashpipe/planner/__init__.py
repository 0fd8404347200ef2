"""Choosing a plan. Imports no torch."""
