"""Events from files, and standings to them."""
