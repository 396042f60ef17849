"""Containers: pickle, zip, torch's files, safetensors, msgpack and text."""
