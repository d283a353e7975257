"""The way out: from the server to a Kombu consumer, and on to settlement."""
