"""Kept for programs that import from here."""

from hf_flashpipe.recipes.cards import publishable as publishable
from hf_flashpipe.recipes.cards import trained_weights as trained_weights
