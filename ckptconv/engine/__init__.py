"""Runs FilePlans: the one path that a model's bytes take."""
