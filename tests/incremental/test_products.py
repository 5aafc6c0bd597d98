"""Both libraries give the same products, whatever the layout of the matrices."""

import pytest
import torch

from rapf import devices
from rapf.devices import has_bfloat16

LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T.contiguous().T,
    "with gaps": lambda x: torch.cat([x, x], dim=1)[:, : x.shape[1]],
    "transposed, with gaps": lambda x: torch.cat([x, x]).T.contiguous().T[: len(x)],
}


@pytest.fixture(autouse=True, params=["MKL", "oneDNN"])
def library(request, monkeypatch):
    if request.param == "oneDNN" and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(devices, "_is_amd_with_avx512", lambda: request.param == "oneDNN")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("shape", [(70, 33, 20), (1, 1, 1), (5, 1, 7), (1, 9, 1), (0, 4, 3), (3, 0, 4)], ids=str)
def test_products_have_the_digits_of_float32(layout, shape):
    rows, inner, columns = shape
    a, b, total = torch.randn(rows, inner), torch.randn(inner, columns), torch.randn(rows, columns)
    expected = (a.double() @ b.double()).float()
    torch.testing.assert_close(devices.product(layout(a), layout(b)), expected)
    devices.add_product(changed := layout(total.clone()), layout(a), layout(b), alpha=-1)
    torch.testing.assert_close(changed, total - expected)


@pytest.mark.parametrize("runs", [1, 3])
def test_a_first_axis_counts_runs(runs):
    a, b, total = torch.randn(runs, 6, 5), torch.randn(runs, 5, 4), torch.randn(runs, 6, 4)
    torch.testing.assert_close(devices.product(a, b), a @ b)
    torch.testing.assert_close(devices.add_product(total.clone(), a, b[0]), total + a @ b[0])


@pytest.mark.skipif(not has_bfloat16(torch.device("cpu")), reason="this CPU has no bfloat16 instructions")
def test_a_long_sum_in_bfloat16_rounds_alike_on_any_number_of_threads():
    a, b = torch.randn(4096, 512).bfloat16().T, torch.randn(4096, 100).bfloat16()
    before, found = torch.get_num_threads(), []
    for threads in 1, 4:
        torch.set_num_threads(threads)
        found.append(devices.product(a, b))
    torch.set_num_threads(before)
    assert torch.equal(*found)


def test_a_gradient_passes_through():
    a, b = torch.randn(6, 5), torch.randn(5, 4, requires_grad=True)
    devices.product(a, b).sum().backward()
    torch.testing.assert_close(b.grad, a.T @ torch.ones(6, 4))
