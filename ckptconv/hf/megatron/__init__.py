"""From Megatron Core's whole tensors to those of transformers, whichever files they came in."""
