"""The `evaluate` command: policy evaluation and video."""
