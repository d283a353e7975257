"""Waiting for tasks to end, and deciding when a read has to ask the server."""
