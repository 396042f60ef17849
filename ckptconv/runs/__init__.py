"""A run or experiment folder: what is on disk, and which checkpoint is meant."""
