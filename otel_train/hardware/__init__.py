"""Facts about the machine. Nothing here imports torch."""
