"""Tensors that every process can read and write, though only some hold their values.

A `Handle` is such a tensor. Its `Slot` says where its values come from, and what this process has written to them.
Writes stay private to the process, as they would under DDP, until `commit` finds that all processes have made the same.
Only then do the holders' tensors change. So a read never races with a write.
"""
