"""Data sets, their formats and their scaling."""
