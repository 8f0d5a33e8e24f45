"""The console: pages that the server draws, over the same functions as the API."""
