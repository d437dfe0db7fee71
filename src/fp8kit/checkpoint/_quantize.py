"""`quantize`: a model to an FP8 checkpoint."""

from collections.abc import Sequence

from fp8kit.checkpoint._dialects.registry import Dialect
from fp8kit.checkpoint._files import Location, PathLike
from fp8kit.checkpoint._planning import Scales, Schemes, prepare, require_scales
from fp8kit.checkpoint._results import Summary
from fp8kit.checkpoint._writing.run import Progress


def quantize(
    source: PathLike,
    out: PathLike,
    *,
    scheme: Schemes | None = None,
    dialect: Dialect | None = None,
    skip: str | Sequence[str] = (),
    include: str | Sequence[str] = (),
    adapter: PathLike | None = None,
    scales: Scales | None = None,
    weights_only: bool = False,
    rehearse: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    file: str | None = None,
    copy: str | Sequence[str] = (),
    dry_run: bool = False,
    force: bool = False,
    overwrite: bool = False,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> Summary:
    """Write a model with the weights of its Linear layers in FP8 or FP4, in bounded memory.

    Embeddings, routers, output heads, towers and projectors are kept as they are. A result that
    would load wrongly is mended, or else refused with `CheckpointError` before anything is written.
    So is a run that would quantize nothing. A weight with NaN or Inf ends the run. An interrupted
    run resumes when it is called again, and gives the same bytes.

    Args:
        source: A folder, a safetensors file or a name on the Hub. It is never changed. If it is
            quantized, a layer keeps its codes and scales unless `scheme` names another for it.
        out: A folder, or for ComfyUI a `.safetensors` file.
        scheme: By default `"channel"`; `"block"` for the fp8 dialect and `"tensor"` for ComfyUI.
            The others are `"mxfp8"`, `"nvfp4"` and `"mxfp4"`. For a mix, map patterns, as for
            `skip`, to schemes. A module's exact name wins, then the first pattern that matches,
            and `"*"` stands for the rest.
        dialect: By default `"compressed-tensors"`, or `"comfyui"` if `out` is a file. Without a
            `scheme`, a source in the fp8 dialect stays in it. If that default, or the scheme's,
            would not load and another would, the other is used.
        skip: Further modules to keep: globs that match whole parts of a name, or `re:` and a
            regular expression. Layers that loaders fuse with them are kept too.
        include: Patterns, as for `skip`, for matrices to quantize that would be kept by default.
        adapter: The folder of a LoRA adapter from peft, to merge into the weights.
        scales: `"max"` takes each from its block's largest magnitude, and `"search"` takes the one
            with the least error, which is slower. By default, FP4 is searched and FP8 is not.
        weights_only: Tell loaders not to quantize activations.
        rehearse: Run the installed transformers on the result's headers before anything is written.
            This is done unasked for an architecture that fp8kit does not know.
        revision: A branch, tag or commit of a model on the Hub.
        subfolder: The folder inside it that holds the model, such as a pipeline's `transformer`.
        file: The one safetensors file to read, where a folder holds several models.
        copy: Globs for further files of the source's folder to copy. By default, the result has
            only what loaders and the model card need.
        dry_run: Plan and check, and write nothing.
        force: Write a result that would load wrongly.
        overwrite: Replace a model that is already at `out`, once the new one is written.
        scheduler: The address of a Dask scheduler whose workers see the same paths.
        progress: Called, from any thread, with the bytes done and their total.

    >>> import tempfile, numpy as np, fp8kit.checkpoint as checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint.save(f"{folder}/a.safetensors", {"fc.weight": np.ones((4, 8), "float32")})
    ...     quantize(f"{folder}/a.safetensors", f"{folder}/b.safetensors").changed
    ('fc.weight',)
    """
    require_scales(scales, scheme)
    prepared = prepare(
        Location(source, revision, subfolder, file, copy),
        out,
        scheme=scheme,
        dialect=dialect,
        skip=skip,
        include=include,
        activations="none" if weights_only else "dynamic",
        scales=scales,
        requantize=True,
        adapter=adapter,
        rehearse=rehearse,
        force=force,
    )
    return prepared.write(
        dry_run=dry_run, overwrite=overwrite, scheduler=scheduler, progress=progress
    )
