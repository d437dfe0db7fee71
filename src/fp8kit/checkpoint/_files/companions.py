"""Which of a folder's other files go along with its weights.

People upload results, so a file is carried only if it is known to be needed, or is asked for.
"""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from fp8kit.checkpoint._files import folders, listing, references, usual_names

_LEGAL = re.compile(
    r"((?i:([\w.-]+[-_ ])?(licen[cs]e([-_ ]agreement)?|notices?|copying|use_policy))"
    r"|LICEN[CS]E[-_.](?!(?i:key))[A-Z][\w-]*(\.\d)?|COPYRIGHT|PATENTS)(?i:\.(md|txt|pdf|rst))?"
)
# Files that one model class or processor of transformers reads, under a name of its own.
_CLASS_FILES = re.compile(
    r"spk_dict\.pt|speaker_embeddings/.*\.npy|custom_generate/(generate\.py|requirements\.txt)"
    r"|language_model/(attrs\.json|unigrams\.txt|[^/]*\.(arpa|binary)|[^/]*(gram|lm)[^/]*\.bin)"
)
# A processor keeps each of its further parts in a folder, such as `qformer_tokenizer`.
_PROCESSOR_FOLDERS = re.compile(r"\w*(tokenizer|processor|feature_extractor)")
# The same weights for other runtimes, and what a trainer leaves behind. Nobody misses these.
_COPIES = re.compile(
    r"((pytorch|tf|flax|rust|diffusion_pytorch|diffusion_flax)_model|model|consolidated)"
    r"(\.safetensors|[-_.](fp|bf)\d+|\.(non_)?ema|-\d+-of-\d+|\.\d+(?=\.pth))*\.\w+"
    r"|((en|de)coder_\w*)?model\w*\.onnx(_data)?|.*\.(gguf|tflite|nemo)"
    r"|(training_args|optimizer|scheduler|scaler|rng_state\w*)\.\w+"
)
_NEEDLESS_FOLDERS = re.compile(
    r"onnx|openvino|coreml|metal|original|runs|checkpoint-\d+|__pycache__|lost\+found"
)


class Companions(NamedTuple):
    """Names relative to the folder.

    Attributes:
        needed: What loaders read.
        optional: The card, its pictures, licences, and what was asked for.
        left_out: The rest, less what nobody misses. A folder's files count as "folder/".
        behind_links: The files and folders that loaders read, and that are links to elsewhere.
        unmatched: The globs that picked no file.
    """

    needed: list[str]
    optional: list[str]
    left_out: list[str]
    behind_links: list[str]
    unmatched: list[str]


def sort(
    folder: Path,
    names: Iterable[str],
    weights: Collection[str],
    globs: Collection[str] = (),
    parts: Collection[str] = (),
) -> Companions:
    """Decide on each of `names` but the `weights` that were read. They need not be on disk yet.

    `parts` are the subfolders of a pipeline.
    """
    listed, modules = set(names).difference(weights), {*references.module_folders(folder), *parts}
    closed = {name for name in listed if _is_closed(folder, name, globs)}
    files = listed - closed

    def with_references(start: Iterable[str]) -> set[str]:
        found, new = set[str](), set(start)
        while new:
            found |= new
            reached = (references.referred_to(folder, name) for name in new - closed)
            new = (set().union(*reached) & listed) - found
        return found

    known = (name for name in listed if _is_needed(name, modules, listed))
    configs = [folders.CONFIG, *(f"{part}/{folders.CONFIG}" for part in parts)]
    code = references.code_of_pipeline(folder) if parts else ()
    needed = with_references([*known, *configs, *code]) & listed
    picked = {glob: {n for n in files if listing.matches(glob, n)} for glob in globs}
    picked = {glob: {n for n in found if not _would_mislead(n)} for glob, found in picked.items()}
    papers = (name for name in listed if name == usual_names.CARD or _is_legal(name, parts))
    optional = (with_references(papers).union(*picked.values()) & files) - needed

    series = set(map(_series, weights))
    missed = (n for n in listed - needed - optional if _series(n) in series or not _is_needless(n))
    return Companions(
        sorted(needed & files),
        sorted(optional),
        sorted({_as_reported(name, parts) for name in missed}),
        sorted(needed & closed),
        [glob for glob, found in picked.items() if not (found or glob in parts)],
    )


def _is_legal(name: str, parts: Collection[str]) -> bool:
    """A part of a pipeline may have a licence of its own."""
    top, _, rest = name.partition("/")
    return bool(_LEGAL.fullmatch(rest if top in parts else name))


def _as_reported(name: str, parts: Collection[str]) -> str:
    top, slash, _ = name.partition("/")
    return name if top in parts else top + slash


def _is_closed(folder: Path, name: str, globs: Collection[str]) -> bool:
    """Whether a name is of a folder that was not entered, or of a link that is not followed."""
    if name.endswith("/"):
        return True
    if not (folder / name).is_symlink():  # `names_in` has dealt with the folders above it
        return False
    parent, _, own = name.rpartition("/")
    is_far = listing.leaves(folder, name) and listing.leaves(folder / parent, own)
    return is_far and not listing.spelled_out(globs, name)


def _is_needed(name: str, modules: Collection[str], listed: Collection[str]) -> bool:
    """Whether loaders read a file although no other file names it."""
    path, (top, in_folder, rest) = PurePosixPath(name), name.partition("/")
    if _is_hidden(name):
        return False
    if not in_folder:
        return usual_names.is_setting(name) or bool(_CLASS_FILES.fullmatch(name))
    if top in modules or _PROCESSOR_FOLDERS.fullmatch(top):
        is_copy = path.suffix in folders.PICKLES and f"{path.parent}/{folders.WEIGHTS}" in listed
        is_template = usual_names.is_template(rest)
        return not rest or is_template or (usual_names.is_part_of_module(rest) and not is_copy)
    is_template = usual_names.is_template(name) or name == f"{usual_names.TEMPLATES}/"
    return is_template or bool(_CLASS_FILES.fullmatch(name))


def _would_mislead(name: str) -> bool:
    """Whether loaders would take a file for the result's weights, or for their description."""
    is_weights = usual_names.WEIGHTS.fullmatch(name) and name.endswith(".safetensors")
    return bool(is_weights or folders.is_index(name) or usual_names.DECLARATIONS.fullmatch(name))


def _is_needless(name: str) -> bool:
    top, in_folder, _ = name.partition("/")
    own = PurePosixPath(name).name
    if _is_hidden(name) or (in_folder and _NEEDLESS_FOLDERS.fullmatch(top)):
        return True
    if in_folder:
        return own == "pytorch_model.bin"
    is_copy = name.endswith(folders.ANY_WEIGHTS) and _COPIES.fullmatch(name)
    return bool(is_copy or usual_names.INDEXES.fullmatch(name) or _would_mislead(name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or "/." in name


def _series(name: str) -> str:
    """What the names of a model's shards have in common."""
    return re.sub(r"\d+(?=-of-\d+)", "#", name)
