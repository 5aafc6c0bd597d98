"""CLIP's activation on a CPU, without the three arrays that the libraries make for it."""

from torch import Tensor, float32, nn
from torch.nn.functional import silu

from rapf.kernels import ARRAY, WHOLE, compiled

_SOURCE = """
void quick_gelu(int64_t size, float *x) {
    for (int64_t i = 0; i < size; i++) {
        float e = exponential(-1.702f * fabsf(x[i]));
        x[i] *= (x[i] > 0 ? 1 : e) / (1 + e);
    }
}
"""


class QuickGelu(nn.Module):
    """x sigmoid(1.702 x), in the place of x."""

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == float32 and x.is_contiguous() and (kernel := compiled(_SOURCE)):
            kernel.quick_gelu(WHOLE(x.numel()), ARRAY(x.data_ptr()))
            return x
        return silu(x.mul_(1.702), inplace=True).mul_(1 / 1.702)
