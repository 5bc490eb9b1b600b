"""Record the states that a TRPO run visits, as a callback of its training loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from .. import InputError

if TYPE_CHECKING:
    from bivwac_trpo_continuous import Callback, Logger, RunDirectory, StepResult, Trainer

STATES = "states.f32"  # in a run directory, raw float32 [steps, 2]: the position and velocity before each step


class StateRecorder:
    """Has the interface of the script's `Callback`, which it cannot subclass without importing torch."""

    log_headers: Mapping[str, bytes] = {STATES: b""}  # a resume rewinds it together with episodes.csv
    config: Mapping[str, Any] = {}
    is_finished = True

    def __init__(self, trainer: Trainer) -> None:
        self.env = trainer.envs[0]

    def on_start(self, directory: RunDirectory, logger: Logger) -> None:
        self.directory, self.obs = directory, self.env.obs

    def on_step(self, result: StepResult) -> None:
        self.directory.append_log(STATES, self.obs.astype("<f4").tobytes())
        self.obs = self.env.obs

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def record(flags: Sequence[str]) -> None:
    """Run the TRPO script with `flags`, and log the states that it acts on in its run directory."""
    import bivwac_trpo_continuous as trpo

    with trpo.handle_cli_errors():
        try:
            args = trpo.parse_args(flags)
            if args.num_envs != 1:
                raise InputError(f"--num-envs must be 1, not {args.num_envs}: {STATES} holds one environment's states")
            with trpo.open_trainer(args) as trainer:
                trpo.run_training_loop(trainer, [cast("Callback", StateRecorder(trainer))])
        except trpo.ConfigurationError as error:
            raise InputError(str(error)) from None
