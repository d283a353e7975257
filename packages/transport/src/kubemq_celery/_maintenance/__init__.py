"""What workers and the upkeep do in the background, for the whole fleet."""
