"""The stored queues: sending to their channels, reading them and counting them."""
