"""Names, formats and arithmetic. Nothing here does I/O or has a thread."""
