"""Running studies: protocols, the loop, executors and the writer."""
