"""Train a peer with a script's settings, and print the time and the step as it goes.

python benchmarks/peers.py {sb3,sbx} {sac,ppo,trpo} [that script's flags]
"""

import importlib
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def convert_settings(args, activations):
    """A script's `Args` as a peer's keyword arguments. `activations` is torch.nn, or flax.linen."""
    policy = {"net_arch": [args.hidden_size] * 2}
    if hasattr(args, "tau"):
        same = {name: getattr(args, name) for name in ("buffer_size", "learning_starts", "batch_size", "tau", "gamma")}
        return same | {"learning_rate": args.q_lr, "policy_kwargs": policy}
    name = {"tanh": "Tanh", "relu": "ReLU"}[args.activation] if hasattr(activations, "ReLU") else args.activation
    policy |= {"activation_fn": getattr(activations, name), "ortho_init": args.ortho_init}
    policy |= {"log_std_init": args.log_std_init}
    names = {"n_steps": "num_steps", "batch_size": "minibatch_size"}
    if hasattr(args, "clip_coef"):
        names |= {"n_epochs": "update_epochs", "clip_range": "clip_coef"}
        names |= {name: name for name in ("ent_coef", "vf_coef", "max_grad_norm")}
    else:
        names |= {"n_critic_updates": "update_epochs", "cg_max_steps": "cg_steps"}
        names |= {name: name for name in ("target_kl", "cg_damping")}
    names |= {name: name for name in ("gamma", "gae_lambda", "learning_rate")}
    settings = {peer_name: getattr(args, name) for peer_name, name in names.items()} | {"policy_kwargs": policy}
    if getattr(args, "anneal_lr", False):
        settings["learning_rate"] = lambda remaining_fraction: max(0, remaining_fraction) * args.learning_rate
    return settings


def build_model(library, algorithm, args):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    module = "sbx" if library == "sbx" else "sb3_contrib" if algorithm == "trpo" else "stable_baselines3"
    peer = getattr(importlib.import_module(module), algorithm.upper())
    env = make_vec_env(args.env_id, args.num_envs, seed=args.seed, monitor_dir=args.run_dir)
    env = env if algorithm == "sac" else VecNormalize(env, gamma=args.gamma, norm_reward=args.norm_reward)
    activations = importlib.import_module("flax.linen" if library == "sbx" else "torch.nn")
    return peer("MlpPolicy", env, seed=args.seed, device=args.device, **convert_settings(args, activations))


def import_script(algorithm):
    return importlib.import_module(f"bivwac_{algorithm}_continuous")


def main(library, algorithm, *flags):
    args = import_script(algorithm).parse_args(flags)
    model = build_model(library, algorithm, args)
    interval, first_step = (20, args.learning_starts) if algorithm == "sac" else (args.num_steps * args.num_envs, 0)

    def print_mark(*_):
        step = model.num_timesteps - args.num_envs  # the steps whose updates are over
        if step > first_step and step % interval == 0:
            print(time.time(), step, flush=True)
        return True

    model.learn(args.total_timesteps, callback=print_mark)


if __name__ == "__main__":
    main(*sys.argv[1:])
