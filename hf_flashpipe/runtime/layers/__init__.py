"""The passes of single layers, in a form that a schedule can split and recompute."""
