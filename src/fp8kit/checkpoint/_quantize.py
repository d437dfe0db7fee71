"""`quantize`: a model to an FP8 checkpoint."""

from collections.abc import Sequence
from typing import Any

from fp8kit._spec import patterns
from fp8kit.checkpoint._dialects.declaration import Activations
from fp8kit.checkpoint._dialects.registry import WRITERS, Dialect
from fp8kit.checkpoint._files import Location, PathLike, load
from fp8kit.checkpoint._planning import Scales, Schemes, prepare, require_scales
from fp8kit.checkpoint._planning.pipeline import prepare_pipeline
from fp8kit.checkpoint._planning.prepared import require_options
from fp8kit.checkpoint._results import CheckpointError, Summary
from fp8kit.checkpoint._writing.output import is_one_file, out_path
from fp8kit.checkpoint._writing.run import Progress, run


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

    A pipeline of diffusers gives a pipeline. Its denoiser and large text encoders are quantized,
    and the other parts copied. `scheme` and `dialect` are then the denoiser's, and `skip` and
    `include` also take the names of parts.

    Args:
        source: A folder, a safetensors file or a name on the Hub. It is never changed. If it is
            quantized, a layer keeps its codes and scales unless `scheme` names another for it.
        out: A folder, or for ComfyUI a `.safetensors` file.
        scheme: By default `"channel"`; `"block"` for the fp8 dialect and `"tensor"` for ComfyUI.
            The others are `"mxfp8"`, `"nvfp4"` and `"mxfp4"`. For a mix, map patterns, as for
            `skip`, to schemes. A module's exact name wins, then the first pattern that matches,
            and `"*"` stands for the rest.
        dialect: By default `"compressed-tensors"`; `"torchao"` for a model of diffusers, and
            `"comfyui"` if `out` is a file. Without a `scheme`, a source in the fp8 dialect stays in
            it. If that default, or the scheme's, would not load and another would, that is used.
        skip: Further modules to keep: globs that match whole parts of a name, or `re:` and a
            regular expression. Layers that loaders fuse with them are kept too.
        include: Patterns, as for `skip`, for matrices to quantize that would be kept by default.
        adapter: The folder of a LoRA adapter from peft, to merge into the weights.
        scales: `"max"` takes each from its block's largest magnitude, and `"search"` takes the one
            with the least error, which is slower. By default, FP4 is searched and FP8 is not.
        weights_only: Tell loaders not to quantize activations.
        rehearse: Run the installed transformers or diffusers on the result's headers before
            anything is written. transformers is run unasked for an unknown architecture.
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
    target = out_path(out)
    activations: Activations = "none" if weights_only else "dynamic"
    require_options(target, scheme, dialect, activations, scales)
    skip, include = patterns.listed(skip), patterns.listed(include)
    is_one_model = is_one_file(target) or (dialect is not None and WRITERS[dialect].one_file)
    model = load(Location(source, revision, subfolder, file, copy), whole=not is_one_model)
    form: dict[str, Any] = {"scheme": scheme, "dialect": dialect, "requantize": True}
    options: dict[str, Any] = {
        "skip": skip,
        "include": include,
        "activations": activations,
        "scales": scales,
        "rehearse": rehearse,
        "force": force,
    }
    if not model.parts:
        prepared = prepare(model, target, adapter=adapter, **form, **options)
        output, findings = prepared.output(), prepared.findings
    elif adapter is None:
        output, findings = prepare_pipeline(model, target, for_denoisers=form, **options)
    else:
        raise CheckpointError(
            f"{model.path} is a pipeline, and an `adapter` is for one model: choose its part with "
            "`subfolder`"
        )
    return run(
        output,
        findings,
        dry_run=dry_run,
        overwrite=overwrite,
        scheduler=scheduler,
        progress=progress,
    )
