"""Time arithmetic with no I/O."""
