"""Entitlements, adjustments, their approval, and the wallet."""
