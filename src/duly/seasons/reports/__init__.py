"""What `reconcile` and `explain` make of a season's records."""
