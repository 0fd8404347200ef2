"""Mixtures of experts: their products, their 4-bit weights and their balancing loss."""
