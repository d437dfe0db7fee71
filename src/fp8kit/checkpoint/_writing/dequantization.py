"""The steps that turn a quantized checkpoint into a plain one."""

from fp8kit._spec.format import Format
from fp8kit.checkpoint._dialects.parse import Layer, ParsedCheckpoint
from fp8kit.checkpoint._dialects.registry import MODEL_CONFIG_KEYS
from fp8kit.checkpoint._files import FileTensor, planned
from fp8kit.checkpoint._model.dtype import with_dtype
from fp8kit.checkpoint._model.experts import stacks_to_restore
from fp8kit.checkpoint._writing import gate
from fp8kit.checkpoint._writing.restack import Restack
from fp8kit.checkpoint._writing.steps import Dequantize, Step


def plan_dequantization(parsed: ParsedCheckpoint, wide: str) -> tuple[list[Step], gate.Review]:
    """The steps that make the weights `wide`, and what the gate finds in a folder of them."""
    model = parsed.source

    def step_for(tensor: FileTensor) -> Step:
        result = planned(tensor.name, wide, tensor.shape)
        if layer := parsed.layers.get(tensor.name):
            if layer.transposed:
                return _transposing(layer, result)
            return Dequantize(layer.weight, result, layer.scale, layer.scheme, layer.factor)
        tensor = parsed.plain[tensor.name]
        narrow = wide == "float32" and tensor.element in ("bfloat16", "float16")
        return Step(tensor, result if narrow or isinstance(tensor.element, Format) else tensor)

    wanted = parsed.layers.keys() | parsed.plain.keys()
    steps = {name: step_for(tensor) for name, tensor in model.tensors.items() if name in wanted}
    in_stacks = {
        matrix.name for stack in parsed.stacks for each in stack.experts for matrix in each
    }
    separate = {name: step.result for name, step in steps.items() if name not in in_stacks}
    for stack in (*parsed.stacks, *stacks_to_restore(model, separate)):
        parts = [[steps.pop(matrix.name) for matrix in expert] for expert in stack.experts]
        result = planned(stack.name, parts[0][0].result.element, stack.shape)
        steps[stack.name] = Restack(parts[0][0].source, result, parts, stack.transposed)

    config = None if model.config is None else model.plain_config
    if config and model.model_type and not model.in_mistrals_form:  # diffusers raises on a dtype
        config = with_dtype({k: v for k, v in config.items() if k not in MODEL_CONFIG_KEYS}, wide)
    results = (step.result for step in steps.values())
    return list(steps.values()), gate.review(model, results, config, None)


def _transposing(layer: Layer, result: FileTensor) -> Step:
    """The step for a stack of experts whose matrices the plain model holds as [in, out]."""
    count, rows, columns = result.shape
    parts: list[list[Step]] = [
        [Dequantize(layer.weight.matrix(n), result.matrix(n), layer.scale.matrix(n), layer.scheme)]
        for n in range(count)
    ]
    return Restack(layer.weight, result._replace(shape=(count, columns, rows)), parts)
