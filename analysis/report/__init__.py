"""The `report` and `export` commands: tables, figures and exported curves."""
