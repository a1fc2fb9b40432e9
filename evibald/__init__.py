"""The `evibald` command. Each command imports its libraries only when it runs."""
