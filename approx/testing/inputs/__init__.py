"""What a check tries: kinds of argument, and their regimes."""
