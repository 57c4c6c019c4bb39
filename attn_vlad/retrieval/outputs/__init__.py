"""What an index gives to people and to other tools."""
