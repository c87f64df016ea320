"""Blocks, the stores that hold them, and the file systems below those."""
