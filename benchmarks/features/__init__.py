"""The sources of local features other than a stock backbone."""
