"""Attention and loss: Triton kernels, their CPU path and tile tables. Imports torch and triton only."""
