"""The stored format of a study, and statistics over its runs."""
