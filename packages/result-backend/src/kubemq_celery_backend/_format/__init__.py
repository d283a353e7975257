"""What is stored and sent, and the rules for reading it. Nothing here does I/O."""
