"""The `sweep` command: run specifications and their runners."""
