"""From a file or folder to a Checkpoint. Readers describe tensors and never load them."""
