"""Making a model into what from_pretrained expects."""
