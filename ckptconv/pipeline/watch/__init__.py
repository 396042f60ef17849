"""Exporting each new checkpoint of a run while it trains."""
