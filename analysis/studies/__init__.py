"""The `lesson` and `visits` commands."""
