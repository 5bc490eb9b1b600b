"""The two functions, extracted from each script's source as an engineer would copy them."""

import ast
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ALGORITHMS, SCRIPTS


def extract_function(script, name):
    source = Path(script.__file__).read_text()
    (node,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == name)
    namespace = {"torch": torch}
    exec(ast.get_source_segment(source, node), namespace)
    return namespace[name]


pytestmark = pytest.mark.parametrize(
    ("loss", "correction"),
    [(extract_function(s, "bivwac_loss"), extract_function(s, "bivwac_correction")) for s in SCRIPTS],
    ids=ALGORITHMS,
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
alphas = st.floats(0, 0.999, allow_subnormal=False)


@st.composite
def generate_pairs(draw):
    shape = [*draw(st.lists(st.integers(1, 3), max_size=2)), draw(st.integers(2, 40))]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    return (10 ** draw(st.integers(-2, 2)) * torch.randn(2, *shape, generator=generator).double()).unbind()


@pytest.mark.parametrize(("alpha", "value", "delta"), [(0, 14 / 3, -3), (0.25, 5.75, -2), (0.5, 41 / 6, 0)])
def test_hand_values(loss, correction, alpha, value, delta):
    prediction, target = torch.tensor([2.0, 1.0, 10.0]), torch.tensor([1.0, -1.0, 4.0])  # residuals 1, 2, 6
    assert loss(prediction, target, alpha).item() == pytest.approx(value)
    assert correction(prediction, target, alpha).item() == pytest.approx(delta)


@seeded
@given(generate_pairs())
def test_half_is_half_the_mse_and_needs_no_correction(loss, correction, pair):
    prediction, target = pair
    torch.testing.assert_close(loss(*pair, 0.5), ((prediction - target) ** 2).mean(-1) / 2)
    assert not correction(*pair, 0.5).any()


@seeded
@given(generate_pairs(), st.integers(-1000, 1000))
def test_zero_ignores_a_shift_and_the_correction_removes_it(loss, correction, pair, shift):
    prediction, target = pair
    torch.testing.assert_close(loss(prediction + shift, target, 0), loss(prediction, target, 0))
    corrected = prediction + shift + correction(prediction + shift, target, 0).unsqueeze(-1)
    assert (corrected - target).mean(-1).abs().max() < 1e-9


@seeded
@given(generate_pairs(), alphas)
def test_gradient_has_its_closed_form_and_does_not_reach_the_target(loss, correction, pair, alpha):
    prediction, target = (tensor.clone().requires_grad_() for tensor in pair)
    loss(prediction, target, alpha).sum().backward()
    residual = pair[0] - pair[1]
    bias = residual.mean(-1, keepdim=True)
    expected = 2 / residual.shape[-1] * (alpha * bias + (1 - alpha) * (residual - bias))
    torch.testing.assert_close(prediction.grad, expected)
    correction(prediction, target, alpha).sum().backward()
    assert target.grad is None


def test_a_large_bias_does_not_round_away_the_variance(loss, correction):
    assert loss(torch.tensor([1.0, 2.0, 6.0]) + 1e5, torch.zeros(3), 0).item() == pytest.approx(14 / 3)


@pytest.mark.parametrize(
    "shapes", [([8, 1], [8]), ([8], [8, 1]), ([8, 1], [8, 1]), ([2, 8], [8]), ([1], [1]), ([], [])]
)
def test_shapes_never_broadcast(loss, correction, shapes):
    for function in (loss, correction):
        with pytest.raises(ValueError, match="shapes") as error:
            function(*map(torch.zeros, shapes), 0.1)
        assert f"{shapes[0]} and {shapes[1]}" in str(error.value)
