"""A simulated accelerator, with which tests check device code on a CPU.

    with simulate_device() as device:
        model = deepcopy(model).to(DEVICE)
        model.predict(images.to(DEVICE))
        with device.count_synchronizations() as synchronizations:
            ...
        assert not synchronizations  # a list of "operator at file:line"

A tensor on `DEVICE` reports torch's "meta" device and holds its values in a CPU tensor, so results equal the CPU's.
Like a GPU, the device refuses operands on mixed devices and NumPy conversion, and has its own default generator. Like
MPS, it refuses float64. It has no autocast, streams or graphs. Its tensors are usable only inside the block.
"""

import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")

_TRANSFERS = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TENSOR_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class DeviceTensor(Tensor):
    """A tensor on `DEVICE`, whose values are in `host_tensor`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host_tensor):
        if host_tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError("The simulated device has no float64.")
        with torch.inference_mode(host_tensor.is_inference()):
            tensor = Tensor._make_wrapper_subclass(
                cls,
                host_tensor.shape,
                strides=host_tensor.stride(),
                storage_offset=host_tensor.storage_offset(),
                dtype=host_tensor.dtype,
                device=DEVICE,
            )
        tensor.host_tensor = host_tensor
        return tensor

    def __repr__(self):
        return f"DeviceTensor({self.host_tensor!r})"

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise RuntimeError(f"{operator} was called on a simulated tensor outside simulate_device().")


class SimulatedDevice(TorchDispatchMode):
    """Runs each operator on the host tensors, after checking it against an accelerator's rules."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()
        self.synchronizations = []

    @contextmanager
    def count_synchronizations(self):
        """Yield a list of the block's blocking operations: copies to or from the host, and data-dependent shapes."""
        self.synchronizations = []
        try:
            yield self.synchronizations
        finally:
            self.synchronizations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        has_device_input = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
        has_device_output = kwargs["device"].type == DEVICE.type if kwargs.get("device") else has_device_input
        if not (has_device_input or has_device_output):
            return operator(*args, **kwargs)
        self._check_operator(operator, args, tensors, has_device_output)
        host_args, host_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.host_tensor, (args, kwargs))
        if "device" in kwargs:
            host_kwargs["device"] = "cpu"
        with self._use_device_generator() if torch.Tag.nondeterministic_seeded in operator.tags else nullcontext():
            output = operator(*host_args, **host_kwargs)
        if not has_device_output:
            return output
        input_by_id = {id(getattr(tensor, "host_tensor", tensor)): tensor for tensor in tensors}
        if torch.Tag.inplace_view in operator.tags:
            return return_and_correct_aliasing(operator, args, kwargs, args[0])
        if operator._schema.is_mutable:
            return tree_map_only(Tensor, lambda tensor: input_by_id.get(id(tensor), DeviceTensor(tensor)), output)
        return tree_map_only(Tensor, DeviceTensor, output)

    def _check_operator(self, operator, args, tensors, has_device_output):
        name = operator.overloadpacket.__name__
        has_host_input = any(not isinstance(tensor, DeviceTensor) and tensor.ndim for tensor in tensors)
        if name in _TRANSFERS:
            is_blocking = has_host_input or not has_device_output
        elif name in _INDEXING and isinstance(args[0], DeviceTensor):
            indices = [index for index in args[1] if index is not None]
            is_fill = name != "index" and len(indices) == 1 and args[2].ndim == 0
            is_blocking = has_host_input or (not is_fill and any(index.dtype == torch.bool for index in indices))
        elif has_host_input and not name.endswith("_like") and not name.startswith("new_"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {DEVICE} and cpu.")
        else:
            is_blocking = bool(_DATA_DEPENDENT_TAGS & set(operator.tags))
        if is_blocking:
            frame = next((frame for frame in traceback.extract_stack()[::-1] if "/athena/" in frame.filename), None)
            self.synchronizations.append(f"{name} at {frame.filename}:{frame.lineno}" if frame else name)

    @contextmanager
    def _use_device_generator(self):
        host_state = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host_state)


class _HostDataUpload(TorchFunctionMode):
    """Builds tensors from Python data on the host and copies them, since torch would create them without values."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function in (Tensor.__getitem__, Tensor.__setitem__) and isinstance(args[0], DeviceTensor):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            indices = tuple(_to_index_tensor(index) if isinstance(index, list | range) else index for index in indices)
            values = (torch.as_tensor(value, dtype=args[0].dtype) for value in args[2:] if not torch.is_tensor(value))
            return function(args[0], indices, *(tuple(values) or args[2:]))
        if function in _TENSOR_CONSTRUCTORS:
            default_device = args[0].device if isinstance(args[0], Tensor) else "cpu"
            if torch.device(kwargs.get("device") or default_device).type == DEVICE.type:
                return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        return function(*args, **kwargs)


def _to_index_tensor(indices):
    return torch.tensor(indices) if len(indices) else torch.zeros(0, dtype=torch.long)


@contextmanager
def simulate_device():
    """Yield a `SimulatedDevice`, which makes `DEVICE` usable inside the block."""
    device = SimulatedDevice()
    real_autocast = torch.autocast
    real_generator = torch.Generator

    class Generator(real_generator):
        def __new__(cls, device="cpu"):
            return real_generator()

    device_module = SimpleNamespace(
        get_rng_state=lambda *_: device.generator.get_state(),
        set_rng_state=lambda state, *_: device.generator.set_state(state),
        synchronize=lambda *_: None,
    )
    with ExitStack() as stack:
        stack.enter_context(patch("torch.meta", device_module, create=True))
        stack.enter_context(patch("torch.Generator", Generator))
        stack.enter_context(patch("torch.autocast", lambda _, *args, **kwargs: real_autocast("cpu", *args, **kwargs)))
        stack.enter_context(patch("torch.is_autocast_enabled", lambda *_: False))
        stack.callback(getattr(torch.get_device_module, "cache_clear", lambda: None))
        stack.enter_context(_HostDataUpload())
        yield stack.enter_context(device)
