"""The shared log, which keeps the entries of any number of keys on a few channels."""
