"""Kept for programs that import from here."""

from hf_flashpipe.recipes.recipe import Recipe as Recipe
