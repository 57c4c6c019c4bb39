"""The quality and speed of photo search."""
