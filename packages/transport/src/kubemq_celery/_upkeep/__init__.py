"""What every consumer of a durable queue does in the background, for the whole fleet."""
