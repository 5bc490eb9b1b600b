"""A batched job against the same runs trained separately."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from batched_support import assert_similar_runs, plan_grid, train_batched, train_separately, write_edited_script
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_run, read_json, read_state, sac

from analysis.sweep.batched import job
from analysis.sweep.batched.global_rngs import GlobalRngs
from analysis.sweep.batched.graphs import stack_copies, vectorize_graph
from analysis.sweep.batched.interface import load_program

FLOAT64_EDITS = [
    ("mean, log_std = self.net(obs)", "mean, log_std = self.net(obs.double())"),
    (
        "[self.log_ent_coef], args.q_lr, eps=1e-8)\n",
        "[self.log_ent_coef], args.q_lr, eps=1e-8)\n        self.double()\n",
    ),
    (
        "        action, log_prob = self.actor(batch.obs, noise[0])\n",
        "        batch, noise = Batch(*(field.double() for field in batch)), noise.double()\n"
        "        action, log_prob = self.actor(batch.obs, noise[0])\n",
    ),
]


def add_flags(specs, *flags_per_run):
    return [
        replace(spec, flags=(*spec.flags, *flags.split())) for spec, flags in zip(specs, flags_per_run, strict=True)
    ]


@pytest.fixture
def cohorts(monkeypatch):
    """The sizes of the batches in each cohort that a job trains."""
    sizes, create_batches = [], job.create_batches

    def record_sizes(runs):
        batches = create_batches(runs)
        sizes.append([len(batch.specs) for batch in batches])
        return batches

    monkeypatch.setattr(job, "create_batches", record_sizes)
    return sizes


def test_one_batch_of_different_runs_matches_separate_runs_in_float64(tmp_path, cohorts):
    script_path = write_edited_script(tmp_path, *FLOAT64_EDITS)
    variants = "--alpha 0.5 --q-lr 0.01", "--alpha 0 --correction", "--alpha 0.4 --final-alpha 0.001 --correction"
    actual, expected = (
        add_flags(
            plan_grid(tmp_path / name, "--total-timesteps 101", seeds=(1, 2, 3), script_path=script_path), *variants
        )
        for name in ("batched", "plain")
    )
    assert_similar_runs(train_batched(actual), train_separately(expected), tolerance=1e-9)
    assert read_state(actual[0].directory)["agent"]["actor.net.0.weight"].dtype == torch.float64
    assert cohorts == [[3]]
    assert read_json(actual[0].directory / "config.json")["batched"] is True


def test_runs_with_other_shapes_step_counts_and_global_rngs_match_separate_runs(tmp_path, cohorts, monkeypatch):
    monkeypatch.setattr(job, "get_worker_count", lambda: 2)
    variants = [
        "--learning-starts 0 --total-timesteps 12",
        "--gradient-steps 3 --total-timesteps 45 --snapshot-frequency 22",
        "--num-envs 3",
        "--checkpoint-seconds 0 --learning-starts 2 --total-timesteps 5",
    ]
    actual, expected = (
        add_flags(plan_grid(tmp_path / name, env_ids=["batched_tasks:Normals-v0"], seeds=range(4)), *variants)
        for name in ("batched", "plain")
    )
    actual, expected = (
        [replace(spec, total_timesteps=count) for spec, count in zip(specs, [12, 45, 60, 5], strict=True)]
        for specs in (actual, expected)
    )
    assert_similar_runs(train_batched(actual), train_separately(expected))
    assert cohorts == [[3, 1]]
    snapshots = [torch.load(specs[1].directory / "snapshots/44.pt")["actor"] for specs in (actual, expected)]
    torch.testing.assert_close(*snapshots)


def test_plain_and_batched_commands_extend_each_others_runs(tmp_path):
    train_separately(plan_grid(tmp_path / "mixed", "--total-timesteps 45", seeds=[1]))
    train_batched(plan_grid(tmp_path / "mixed", "--total-timesteps 52", seeds=[1]))
    actual = train_separately(plan_grid(tmp_path / "mixed", seeds=[1]))
    assert_similar_runs(actual, train_separately(plan_grid(tmp_path / "plain", seeds=[1])))


def test_failed_runs_stop_alone_and_close_their_environments(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "get_worker_count", lambda: 2)
    faults = "exception", "crash", "divergence", "none", "none"  # the second and the fourth share a worker
    specs = plan_grid(tmp_path, '--env-kwargs {"fault":0}', ["batched_tasks:Failing-v0"], seeds=range(5))
    kwargs = [json.dumps({"fault": fault, "marker_directory": str(tmp_path)}).replace(" ", "") for fault in faults]
    specs = add_flags(specs, *(f"--env-kwargs {text} --seed {1 if 'none' in text else 2}" for text in kwargs))
    raised, crashed, diverged, _, finished = (spec.log_path.read_text() for spec in train_batched(specs))
    assert [spec.is_finished for spec in specs] == [False] * 4 + [True]
    assert "Traceback" in raised
    assert "ConnectionError: the simulator disconnected" in raised
    assert "exited with status -9" in crashed
    assert "the loss is not finite" in diverged
    assert "Traceback" not in diverged
    assert "Finished" in finished
    assert {path.name for path in tmp_path.glob("closed-*")} == {
        "closed-exception-2",
        "closed-divergence-2",
        "closed-none-1",
    }


@pytest.mark.slow
def test_runs_that_do_not_fit_in_memory_are_trained_afterwards_to_the_same_result(tmp_path, monkeypatch, cohorts):
    flags, seeds = "--total-timesteps 46", range(3)
    expected = train_batched(plan_grid(tmp_path / "together", flags, seeds=seeds))
    specs = [replace(spec, buffer_bytes=10**12) for spec in plan_grid(tmp_path / "split", flags, seeds=seeds)]
    monkeypatch.setattr(job, "get_available_memory", lambda: 2.9e12)
    for actual_spec, expected_spec in zip(train_batched(specs), expected, strict=True):
        assert_same_run(actual_spec.directory, expected_spec.directory)
    assert cohorts == [[3], [2], [1]]


def test_slurm_allocation_limits_memory_and_workers(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "10")
    assert (job.get_host_memory(), job.get_worker_count()) == (40 * 2**20, 1)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "25")
    assert job.get_host_memory() == 25 * 2**20


def test_cohort_size_respects_each_limit(tmp_path):
    specs = plan_grid(tmp_path, seeds=[1])
    (run,) = job.plan_runs(load_program(specs[0].program), specs)
    runs, host, device = [run] * 10, run.host_bytes, run.device_bytes
    assert device > sum(tensor.nbytes for tensor in run.trace.example.state)
    assert job.count_fitting_runs(runs, 4.5 * host, 99 * device, 99) == 4
    assert job.count_fitting_runs(runs, 99 * host, 3.5 * device, 99) == 3
    assert job.count_fitting_runs(runs, 5 * (host + device) - 1, None, 99) == 4
    assert job.count_fitting_runs(runs, 99 * host, 99 * device, 7) == 7
    assert job.count_fitting_runs(runs, 0, 0, 99) == 1


def test_vectorized_graph_has_no_loop_over_runs_and_no_tensor_on_the_host(tmp_path):
    specs = plan_grid(tmp_path, seeds=[1])
    trace = job.plan_runs(load_program(specs[0].program), specs)[0].trace
    inputs = trace.example.state + trace.example.update_inputs
    small, large = (vectorize_graph(trace.update, inputs, run_count, "meta") for run_count in (2, 3))
    assert len(small.graph.nodes) == len(large.graph.nodes)
    interpreter = torch.fx.Interpreter(small, garbage_collect_values=False)
    interpreter.run(*stack_copies(inputs, 2, "meta"))
    assert {value.device.type for value in interpreter.env.values() if isinstance(value, torch.Tensor)} == {"meta"}


DRAWS = [random.random, random.gauss, np.random.rand, np.random.randn, lambda: torch.rand(()).item(), lambda: None]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from([0, 1]), st.sampled_from(DRAWS)), max_size=30))
def test_interleaved_global_rngs_give_the_streams_of_separate_processes(schedule):
    rngs, actual = [GlobalRngs(), GlobalRngs()], [[], []]
    for seed, context in enumerate(rngs):
        with context:
            sac.seed_global_rngs(seed)
    for seed, draw in schedule:
        with rngs[seed]:
            actual[seed].append(draw())
    for seed in (0, 1):
        sac.seed_global_rngs(seed)
        assert actual[seed] == [draw() for owner, draw in schedule if owner == seed]


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--device cpu --compile", marks=pytest.mark.slow),
        pytest.param("--device cuda --compile", marks=pytest.mark.cuda),
        pytest.param("--device cuda --no-compile", marks=pytest.mark.cuda),
    ],
)
def test_device_and_compiler_match_separate_runs_and_resume_exactly(tmp_path, capsys, flags):
    grid = {"alphas": (0.5, 0.001), "seeds": (1, 2)}
    actual = train_batched(plan_grid(tmp_path / "batched", f"{flags} --correction", **grid))
    assert "Cannot" not in capsys.readouterr().err
    assert_similar_runs(actual, train_separately(plan_grid(tmp_path / "plain", "--correction", **grid)), 1e-3)
    assert read_json(actual[0].directory / "config.json")["device"] == flags.split()[1]
    assert len(read_state(actual[0].directory)["global_rngs"]) == 3  # a worker that initialised CUDA has more

    train_batched(plan_grid(tmp_path / "resumed", f"{flags} --correction --total-timesteps 50", **grid))
    resumed = train_batched(plan_grid(tmp_path / "resumed", f"{flags} --correction", **grid))
    for resumed_spec, spec in zip(resumed, actual, strict=True):
        assert_same_run(resumed_spec.directory, spec.directory)


@pytest.mark.cuda
def test_tf32_is_recorded(tmp_path):
    (spec,) = train_batched(plan_grid(tmp_path, "--device cuda", seeds=[1]), tf32=True)
    torch.set_float32_matmul_precision("highest")
    assert spec.is_finished
    assert read_json(spec.directory / "config.json")["tf32"] is True
