"""One class for each thing that is kept on the server."""
