"""Finds, on the card at hand, its fastest tiles and where cuDNN beats them."""
