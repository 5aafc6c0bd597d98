"""Telling one kind of error from another."""

import pytest
import torch

from rapf.errors import is_out_of_memory


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.9 GB)"),
        RuntimeError("Invalid buffer size: 27.00 GB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED"),
        RuntimeError("std::bad_alloc"),
    ],
)
def test_each_library_s_words_for_too_little_memory_are_known(error):
    assert is_out_of_memory(error)


def test_a_real_failure_to_allocate_is_told_from_another_fault():
    with pytest.raises(RuntimeError) as too_large:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError) as mismatch:
        torch.ones(2) + torch.ones(3)
    assert is_out_of_memory(too_large.value)
    assert not is_out_of_memory(mismatch.value)
    assert not is_out_of_memory(ValueError("no class is called 'out of memory'"))
