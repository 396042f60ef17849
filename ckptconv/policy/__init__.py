"""A policy: lowered once to a graph of primitives, which a copied runtime or ONNX runs."""
