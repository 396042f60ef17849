"""From what a checkpoint says of an agent to a graph."""
