"""Imported models beside their own projects' code."""
