"""The float version of a quantized torch model: the same weights and ranges, without rounding."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from athena.core.models import use_eval_mode

QUANTIZED_TOLERANCE = 0.3
"""The relative error of the logits that dropping the rounding may cause."""


def is_quantized(model: nn.Module) -> bool:
    """Whether `model` has layers from `torch.ao.nn.quantized`, or a graph with quantization operators."""
    return any(
        (type(module).__module__.startswith("torch.ao.") and "quantized" in type(module).__module__)
        or "quantized_decomposed" in str(getattr(module, "code", ""))
        for module in model.modules()
    )


class FloatModel(nn.Module):
    """Runs the quantized `model` with a differentiable float operator in place of each quantized one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False

    def forward(self, images: Tensor) -> Any:
        """Return the model's output for `images` [N,C,H,W]."""
        with use_eval_mode(self.model), _FloatOperators():
            return self.model(images)


class _FloatOperators(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        namespace, _, name = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", "").partition("::")
        if func is torch.quantize_per_tensor and args[3] == torch.quint8:
            return _clamp_to_range(*args[:3])
        if func in (Tensor.dequantize, torch.dequantize) and not args[0].is_quantized:
            return args[0]
        if namespace == "quantized":
            return _run_float_operator(func, name, args, kwargs)
        if namespace == "quantized_decomposed" and args[0].is_floating_point():
            if name == "quantize_per_tensor":
                return clamp_inclusively(args[0] / args[1] + args[2], args[3], args[4])
            if name == "dequantize_per_tensor":
                return (args[0] - args[2]) * args[1]
        return func(*args, **kwargs)


def clamp_inclusively(values: Tensor, low: float, high: float) -> Tensor:
    """Clamp `values`, with a gradient at `low` and `high` too, where black and white pixels are."""
    clamped = values.detach().clamp(low, high)
    return values.where(clamped == values, clamped)


def _clamp_to_range(values: Tensor, scale: float, zero_point: int) -> Tensor:
    """Clamp `values` to what uint8 represents. Calibration often leaves a ReLU to this range."""
    return clamp_inclusively(values, -int(zero_point) * float(scale), (255 - int(zero_point)) * float(scale))


def _run_float_operator(operator: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """Return the float counterpart of `torch.ops.quantized.<name>`, which is `operator`."""
    packet = getattr(operator, "overloadpacket", operator)
    schema = (packet.new if name.startswith("conv") and "new" in packet.overloads() else packet.default)._schema
    arguments = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    output_range = [arguments.pop(key) for key in list(arguments) if "scale" in key or "zero_point" in key]
    operands = [value for key, value in arguments.items() if key not in ("inplace", "reduce_range")]
    if name.startswith(("linear", "conv")):
        inputs, packed = operands
        weight, bias = packed.unpack() if name.startswith("conv") else _unpack_linear(packed, name)
        weight = weight.dequantize()
        if name.startswith("linear"):
            output = functional.linear(inputs, weight, bias)
        else:
            geometry = packed.stride(), packed.padding(), packed.dilation(), packed.transpose(), packed.output_padding()
            output = torch.convolution(inputs, weight, bias, *geometry, packed.groups())
    elif name.startswith("batch_norm"):
        inputs, weight, bias, mean, variance, epsilon = operands
        output = functional.batch_norm(inputs, mean, variance, weight, bias, eps=epsilon)
    else:
        output = getattr(torch.ops.aten, name.removesuffix("_relu").removesuffix("_scalar"))(*operands)
    if "_relu" in name and name != "leaky_relu":
        output = output.relu()
    return _clamp_to_range(output, *output_range) if output_range else output


def _unpack_linear(packed: Any, name: str) -> tuple[Tensor, Tensor | None]:
    operators = torch.ops.quantized
    return (operators.linear_unpack_fp16 if name.endswith("fp16") else operators.linear_unpack)(packed)
