"""Standings: live, sealed in cutoffs, and verified."""
