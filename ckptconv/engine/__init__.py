"""The one path that a model's bytes take, whether they are written, measured or compared."""
