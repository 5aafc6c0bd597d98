"""A device that is not the CPU, for machines with no GPU. It computes real values, and raises where CUDA would.

    with simulated_device() as simulation:
        rapf.run(cache, device=str(DEVICE))

Its tensors wrap CPU tensors, and go by the name of torch's `meta` device, the one that needs no driver.
It shows where tensors are. It says nothing of a GPU's speed, memory, rounding or streams.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rapf import devices

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class WrongDevice(RuntimeError):
    pass


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        tensor.on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise WrongDevice("A tensor of the simulated device was used outside the simulation, or on another thread.")

    def __repr__(self):
        return f"OnDevice({self.on_cpu})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        return copy

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise WrongDevice("Cannot turn a tensor of the device into NumPy. Use .cpu() first.")
        return self.detach().cpu().numpy()


class _Generator(torch.Generator):
    """The CPU's random numbers, under the name of either device."""

    devices: ClassVar = {}  # by address, since an operation is given another Python object

    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self.devices[self._cdata] = torch.device(device)

    @property
    def device(self):
        return self.devices[self._cdata]


def _each(function, value):
    """Apply a function to the tensors among an operation's arguments or results."""
    if isinstance(value, list | tuple):
        return type(value)([_each(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


class Simulation(TorchDispatchMode):
    """Checks each operation, and then does it on the CPU."""

    def __init__(self, refused_operations, refused_dtypes):
        super().__init__()
        self.refused_operations, self.refused_dtypes = refused_operations, refused_dtypes
        self.operations = Counter()  # on the device, by name
        self.stacked_runs = 0  # the first axis of the last softmax
        self.transfers = 0  # of values to or from the CPU, which waits for the device at each

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, given, name = kwargs or {}, [], operation.overloadpacket.__name__
        _each(given.append, [args, list(kwargs.values())])
        wrappers = {id(tensor.on_cpu): tensor for tensor in given if isinstance(tensor, OnDevice)}
        if not wrappers and DEVICE not in [kwargs.get("device"), *(a for a in args if isinstance(a, torch.device))]:
            self._check_generator(kwargs, CPU)
            return operation(*args, **kwargs)
        if operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # in inference mode, these arrive whole
                return operation._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)

        target = args[0].device if name == "copy_" else kwargs.get("device") or DEVICE
        self._check(name, args, given, target)
        self._check_generator(kwargs, target)
        self.operations[name] += 1
        if name == "_log_softmax":
            self.stacked_runs = len(args[0])

        def unwrap(tensor):
            return tensor.on_cpu if isinstance(tensor, OnDevice) else tensor

        def wrap(values):
            if values.dtype in self.refused_dtypes:
                raise TypeError(f"The simulated device has no {values.dtype}, which {name} would return.")
            if torch.Tag.inplace_view in operation.tags:
                with torch._C._DisableTorchDispatch():
                    args[0].data = OnDevice(values)
            if id(values) in wrappers and operation._schema.is_mutable:
                return wrappers[id(values)]
            with torch.inference_mode(args[0].is_inference() if operation.is_view else values.is_inference()):
                return OnDevice(values)

        options = {key: CPU if key == "device" else _each(unwrap, value) for key, value in kwargs.items()}
        result = operation(*_each(unwrap, args), **options)
        if target == CPU:
            return result.clone() if name == "_to_copy" else result
        return _each(wrap, result)

    def _check(self, name, args, given, target):
        if any(f"_{words}_" in f"_{name}_" for words in self.refused_operations):
            raise NotImplementedError(f"The simulated device has no {name}.")
        on_cpu = [tensor for tensor in given if not isinstance(tensor, OnDevice)]
        assert not any(tensor.is_meta for tensor in on_cpu), f"the simulation lost the values that {name} was given"
        if name in ("copy_", "_to_copy"):
            self.transfers += bool(on_cpu) or target == CPU
            return
        if name in _INDEXING:
            if not isinstance(args[0], OnDevice):
                raise WrongDevice(f"{name}: a tensor on the CPU was indexed with one on the device.")
            on_cpu = [tensor for tensor in on_cpu if not any(tensor is index for index in args[1])]
            self.transfers += any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1])
        self.transfers += name in ("_local_scalar_dense", "nonzero", "bincount", "masked_select", "equal")
        takes_scalars = name not in ("cat", "stack")
        if any(tensor.ndim or not takes_scalars or (name.endswith("_") and tensor is args[0]) for tensor in on_cpu):
            raise WrongDevice(f"{name} was given tensors on both the device and the CPU.")

    def _check_generator(self, kwargs, target):
        if (generator := kwargs.get("generator")) is not None and _Generator.devices.get(
            generator._cdata, CPU
        ) != target:
            raise WrongDevice(f"A generator of another device was used on {target}.")


class _FromPython(TorchFunctionMode):
    """torch turns lists and arrays into tensors out of a dispatch mode's sight. Here that happens on the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.new_tensor:
            function, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device} | kwargs
        if function in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == str(DEVICE):
            if not isinstance(args[0], torch.Tensor):
                return function(*args, **kwargs | {"device": CPU}).to(DEVICE)
            return args[0].to(DEVICE, kwargs.get("dtype"), copy=function is torch.tensor)
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], OnDevice):
            index = tuple(map(_as_index, args[1] if isinstance(args[1], tuple) else [args[1]]))
            values = [torch.as_tensor(v, dtype=args[0].dtype).to(DEVICE) if np.isscalar(v) else v for v in args[2:]]
            args = args[0], index, *values
        return function(*args, **kwargs)


def _as_index(index):
    if isinstance(index, list | range | np.ndarray):
        return torch.as_tensor(index, dtype=None if len(index) else torch.long)
    return index


@contextmanager
def simulated_device(refused_operations=(), refused_dtypes=()):
    """Let `DEVICE` work on this thread, and let rapf find it.

    It refuses tensors of `refused_dtypes`, and operations with one of `refused_operations` among the words of their
    name: "cholesky" stands for linalg_cholesky_ex and cholesky_solve.
    """
    pick_device = devices.pick_device

    def pick(name, **options):
        return DEVICE if name == str(DEVICE) else pick_device(name, **options)

    def swap(old, new):
        for name, module in list(sys.modules.items()):
            if name.startswith("rapf.") and vars(module).get("pick_device") is old:
                module.pick_device = new

    optimizer_globals = vars(sys.modules[torch.optim.Optimizer.__module__])  # torch hides this module
    swap(pick_device, pick)
    try:
        with (
            pytest.MonkeyPatch.context() as patch,
            _FromPython(),
            Simulation(refused_operations, refused_dtypes) as mode,
        ):
            patch.setattr(torch, "Generator", _Generator)
            patch.setattr(_Generator, "devices", {})
            patch.setitem(optimizer_globals, "_get_fused_kernels_supported_devices", lambda: ["cpu", DEVICE.type])
            yield mode
    finally:
        swap(pick, pick_device)  # also in the modules that were imported meanwhile
