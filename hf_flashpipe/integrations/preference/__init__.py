"""Preference tuning: DPO and KTO against a reference model that takes no second copy."""
