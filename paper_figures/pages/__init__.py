"""Self-contained HTML pages, and the report."""
