"""Sweeps, reports and policy evaluation for BiVWAC. The commands are listed in `__main__.py`."""


class InputError(Exception):
    """Invalid input. The message names the cause; the exit status is 2, with no traceback."""
