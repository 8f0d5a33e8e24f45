"""What the SQL stores share: scripts, statements, and every port method that is not a hot path."""
