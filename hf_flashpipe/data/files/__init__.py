"""From names in a recipe to rows of cells."""
