"""Two runs that share two cores, in turns with one run on one core. Needs Linux.

python benchmarks/sharing.py {sac,ppo,trpo} [flags for the two runs]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from race import Contender, build_script_command, format_spread, get_cores


def measure_sharing(directory, algorithm, *flags):
    contenders = []
    try:
        for name, core_count, extra_flags in [("alone", 1, ()), ("first", 2, flags), ("second", 2, flags)]:
            command = build_script_command(algorithm, *extra_flags)
            contenders.append(Contender(command, get_cores(core_count), directory / name))
            contenders[-1].warm_up()
        for _ in range(12):
            contenders[0].run_turn()
            contenders[1].run_turn(partner=contenders[2])
        alone, *pair = (contender.compute_rates(3, 4) for contender in contenders)
    finally:
        for contender in contenders:
            contender.process.kill()
    return np.minimum(*pair) / alone


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        ratios = measure_sharing(Path(directory), *sys.argv[1:])
    print(f"The slower of the two keeps {format_spread(ratios)} of one core's speed")
