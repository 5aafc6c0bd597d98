import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from rapf import RAPF


def plain_fusion(old, new, bias):
    return RAPF(fusion="plain", fusion_bias=bias).fuse(old, new)


def svd_fusion(old, new, bias):
    return RAPF(fusion="svd", fusion_bias=bias).fuse(old, new)


biases = st.floats(0, 1)
fusions = st.sampled_from([plain_fusion, svd_fusion])


@st.composite
def matrices(draw):
    shape = draw(st.integers(1, 9)), draw(st.integers(1, 9))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 10**6)))
    return torch.randn(2, *shape, generator=generator, dtype=torch.float64).unbind()


def test_worked_example():
    old, new = torch.tensor([[0.0, 1], [2, 2]]), torch.tensor([[4.0, 2], [2, 0]])
    # The moves are 4, 1, 0, 2, so with a bias of 0.25 the mask is 1, 0.5, 0.25, 0.75.
    assert_close(plain_fusion(old, new, 0.25), torch.tensor([[4, 1.5], [2, 0.5]]))


@given(matrices(), biases)
def test_agrees_with_the_equations(pair, bias):
    assert_close(svd_fusion(*pair, bias), reference.fuse(*pair, bias))


@given(matrices(), biases, fusions)
def test_an_unchanged_matrix_stays(pair, bias, fuse):
    assert_close(fuse(pair[0], pair[0], bias), pair[0])


@given(matrices(), fusions)
def test_a_bias_of_one_keeps_the_new_matrix_even_when_it_is_not_square(pair, fuse):
    assert_close(fuse(*pair, 1.0), pair[1])


@given(matrices(), biases)
def test_in_the_old_basis_each_entry_keeps_between_the_bias_and_all_of_its_move(pair, bias):
    old, new = pair
    basis = torch.linalg.svd(old).U
    kept = (basis.T @ (svd_fusion(old, new, bias) - old)) / (basis.T @ (new - old))
    assert kept.min() >= bias - 1e-6
    assert_close(kept.max().item(), 1.0)


@given(matrices(), biases, biases, fusions)
def test_a_larger_bias_ends_nearer_the_new_matrix(pair, a, b, fuse):
    low, high = ((fuse(*pair, bias) - pair[1]).norm() for bias in sorted([a, b]))
    assert high <= low + 1e-9


@given(matrices(), biases, fusions)
def test_scaling_both_matrices_scales_the_result(pair, bias, fuse):
    assert_close(fuse(4 * pair[0], 4 * pair[1], bias), 4 * fuse(*pair, bias))


@pytest.mark.parametrize("shape", [(256, 256), (256, 1024), (256, 192)])
def test_float32_fusion_of_an_adapter_agrees_with_the_equations(shape):
    torch.manual_seed(0)
    old, move = torch.randn(2, *shape)
    new = old + 0.1 * move
    expected = reference.fuse(old, new, 0.6)
    error = (svd_fusion(old, new, 0.6) - expected).norm()
    assert error < 0.01 * (plain_fusion(old, new, 0.6) - expected).norm()
