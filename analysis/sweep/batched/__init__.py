"""Train many SAC runs as one job: one batched graph updates them, while worker processes step their environments."""

from ... import InputError


class UnsupportedEditError(InputError):
    """The script does something that the batched job would not reproduce."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"--batched cannot run this script: {cause}. Sweep it without --batched")
