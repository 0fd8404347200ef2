"""Who computes what, and in which order. Imports the standard library only."""
