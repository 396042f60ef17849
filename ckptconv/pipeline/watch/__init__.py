"""Exporting each new checkpoint of a run while it trains."""

FILE_NAME = "watch.json"  # the record that makes a folder a watch's destination
