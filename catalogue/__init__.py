"""`make catalogue`: watches transformers build each of its models, and writes down what it sees."""
