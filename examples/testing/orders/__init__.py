"""The Django part of the shop."""
