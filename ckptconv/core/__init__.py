"""What every layer talks about: dtypes, lazy tensors, models and file plans."""
