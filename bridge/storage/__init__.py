"""Bytes at rest: where they are kept, and how they are read, checked, decompressed and written."""
