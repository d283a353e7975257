"""The way in: from a Kombu publish to messages on the server."""
