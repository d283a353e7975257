"""Giving a queue's messages to its consumers, in whichever process they are."""
