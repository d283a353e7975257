"""Locks, unique tasks and a shared beat, all as entries of the log."""
