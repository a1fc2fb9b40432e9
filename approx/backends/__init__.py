"""How a formula runs: `Rows`, the choice of a backend for each container, and threads."""
