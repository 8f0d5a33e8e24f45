"""Duly's vocabulary and its pure decisions. Nothing here does I/O."""
