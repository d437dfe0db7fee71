"""What `evaluate` returns. Its JSON is these fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fp8kit.torch._model.measure import Measure

LOWEST_BIN, BINS = -40, 44


@dataclass(frozen=True, kw_only=True)
class SchemeCost:
    """How far a quantized model is from the original.

    Attributes:
        kl: The mean KL divergence of its distributions from the original's, in nats. For a model
            that gives none, it is the squared error of the outputs over their squares.
        kl_error: The standard error of that mean.
        perplexity: On the text, or None unless it is a causal language model.
        top1_agreement: The share of distributions in which both models' likeliest token or class
            is the same, or None if there are no distributions.
        size: The bytes of its tensors in a checkpoint.
        ties: The other schemes whose error bars overlap with this one's.
        obstacle: Why `fp8kit quantize` cannot write it so that it loads, or None.
    """

    __module__ = "fp8kit.torch"

    kl: float
    kl_error: float
    perplexity: float | None
    top1_agreement: float | None
    size: int
    ties: tuple[str, ...] = ()
    obstacle: str | None = None


@dataclass(frozen=True, kw_only=True)
class TensorCost:
    """What quantizing one layer's weights, or its inputs, does.

    Attributes:
        share: Of the whole model's estimated KL. All layers' shares add up to 1.
        max_over_rms: The largest magnitude, over the root mean square.
        clipped: The share of values beyond the format's max, once they are scaled.
        flushed: The share of values that are not zero and become so.
        histogram: Entry `i` counts the scaled magnitudes above `max * 2**(i - 40)`, up to twice
            that, where `max` is the format's. The ends take all beyond them. Zeros are left out.
    """

    __module__ = "fp8kit.torch"

    share: float
    max_over_rms: float
    clipped: float
    flushed: float
    histogram: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class LayerCost:
    """One linear layer. `activations` is None where they are not quantized."""

    __module__ = "fp8kit.torch"

    share: float
    weights: TensorCost
    activations: TensorCost | None


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What `evaluate` found.

    Attributes:
        model: The folder or the name on the Hub that was given.
        text: The file, or None for text that the model sampled.
        weights_only: Whether activations were left unquantized.
        against: The checkpoint that was measured in place of any scheme, or None.
        max_kl: The limit on the KL divergence that was asked for, or None.
        tokens: How many were measured, with any that the tokenizer starts each window with.
        truncated: Whether the file has more.
        window: The most tokens in one context.
        perplexity: The original model's, or None unless it is a causal language model.
        size: The bytes of its tensors.
        schemes: Best first. A format other than e4m3fn is in the name, as in `"channel/e5m2"`, and
            a checkpoint given as `against` is `"checkpoint"`.
        scheme: The one that `layers` and `command` are about.
        format: The name of its format.
        layers: By their names in the checkpoint, worst first.
        skip: The modules that `command` keeps as they are, to meet `max_kl`.
        with_skip: What was measured with them kept, or None.
        command: The `fp8kit quantize` command to run, or None.
        advice: The reason for that command, or for there being none.
        floor: What running the original in bfloat16 costs, which most users already accept.
            It is None if the model's code does not run in that type.
        meaning: A sentence on what the figures of `scheme` amount to.
        measure: What each `kl`, and `max_kl`, stands for.
        mixes: If they were asked for, the best mixes of schemes under plain rounding, from the
            smallest. Each is named for its bits, as in `"4.98 bits"`.
    """

    __module__ = "fp8kit.torch"

    model: str
    text: str | None
    weights_only: bool = False
    against: str | None = None
    max_kl: float | None = None
    tokens: int
    truncated: bool
    window: int
    perplexity: float | None
    size: int
    schemes: Mapping[str, SchemeCost]
    scheme: str
    format: str
    layers: Mapping[str, LayerCost]
    skip: tuple[str, ...]
    with_skip: SchemeCost | None
    command: str | None
    advice: str
    floor: SchemeCost | None = None
    meaning: str = ""
    measure: Measure = "KL"
    mixes: Mapping[str, SchemeCost] = field(default_factory=dict)
