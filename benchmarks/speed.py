"""The scripts against their peers and against another checkout, in steady training. Needs Linux.

python benchmarks/speed.py --algorithms sac --env-ids Ant-v4 --cores 1 [-- flags for every contender]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
from peers import import_script
from race import Command, build_script_command, format_spread, get_cores, run_race

HERE = Path(__file__).parent
PEERS = {"sac": ["sb3", "sbx"], "ppo": ["sb3", "sbx"], "trpo": ["sb3"]}
ENV_IDS = ["Ant-v4", "HalfCheetah-v4", "Hopper-v4", "Humanoid-v4", "Walker2d-v4"]


def count_sac_operations(flags):
    """Floating-point operations in the matmuls that one update needs."""
    sac = import_script("sac")
    args = sac.parse_args(flags)
    with sac.make_env(args) as env:
        obs, action, hidden = env.observation_space.shape[0], env.action_space.shape[0], args.hidden_size
    actor_rest, critic_rest = hidden + 2 * action, hidden + 1  # all but the first layer, per hidden unit
    actor = 3 * (obs + actor_rest) + actor_rest  # two forward passes and the weights' gradient; the inputs' gradient
    critic = 4 * (obs + action + critic_rest) + 2 * critic_rest + action  # three and one; two of the inputs' gradient
    return 2 * args.batch_size * hidden * (actor + 2 * critic)


def compare_speed(options, algorithm, env_id, core_count):
    def build_command(**keywords):
        checkout = keywords.get("checkout", HERE.parent)
        has_presets = "preset: " in (checkout / f"bivwac_{algorithm}_continuous.py").read_text(encoding="utf-8")
        flags = ["--env-id", env_id, "--threads", core_count if algorithm == "sac" else 1, *options.flags]
        return build_script_command(algorithm, *["--preset", "paper"] * has_presets, *flags, **keywords)

    commands = {"bivwac": build_command()}
    flags = [*map(str, commands["bivwac"].argv[1:])]
    if options.baseline:
        commands["baseline"] = build_command(checkout=options.baseline.resolve())
    for peer in PEERS[algorithm]:
        if peer in options.peers:
            commands[peer] = Command([HERE / "peers.py", peer, algorithm, *flags], python=options.peer_python)
    if algorithm == "sac":
        commands["matmul"] = Command([HERE / "matmul_rate.py"])
    with tempfile.TemporaryDirectory() as directory:
        results = run_race(commands, get_cores(core_count), Path(directory), options.rounds)

    print(algorithm, env_id, f"on {core_count} core(s)", *options.flags)
    matmul, script_rates = results.pop("matmul", None), results["bivwac"].rates
    for name, (rates, startup_seconds, megabytes) in results.items():
        ratio = f", bivwac is {format_spread(script_rates / rates)} times as fast" if name != "bivwac" else ""
        print(f"  {name:8} {format_spread(rates, 0)} steps/s, start {startup_seconds:.1f} s, {megabytes:.0f} MB{ratio}")
    if matmul:
        share = 100 * script_rates * count_sac_operations(flags) / matmul.rates
        print(f"  {np.median(matmul.rates) / 1e9:.0f} GFLOPS at best; bivwac is at {format_spread(share, 0)}% of that")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", default=list(PEERS), choices=PEERS)
    parser.add_argument("--env-ids", nargs="+", default=ENV_IDS)
    parser.add_argument("--cores", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--peers", nargs="*", default=["sb3", "sbx"], choices=["sb3", "sbx"])
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has the peers installed")
    parser.add_argument("--baseline", type=Path, help="another checkout, whose scripts also take part")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("flags", nargs="*")
    options = parser.parse_args()
    print("Medians and ranges over the rounds. Start is the time to the first logged update.")
    for algorithm in options.algorithms:
        for core_count in options.cores:
            for env_id in options.env_ids:
                compare_speed(options, algorithm, env_id, core_count)


if __name__ == "__main__":
    main()
