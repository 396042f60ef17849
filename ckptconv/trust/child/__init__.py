"""A script for another interpreter. Nothing in ckptconv imports it."""
