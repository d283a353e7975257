"""What all processes must agree on: a log of small records, and who holds which claim."""
