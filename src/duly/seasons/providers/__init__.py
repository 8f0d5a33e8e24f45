"""Outside providers, and the transfers that carry rewards to them."""
