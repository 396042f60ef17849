"""Lowering: turning a checkpoint's weights, and what it says of its agent, into a graph."""
