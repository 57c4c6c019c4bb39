"""The index's folder, and keeping its photos up to date."""
