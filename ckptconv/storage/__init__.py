"""Bytes, files and folders, and staged output: the only file-system calls."""
