"""The arguments and options that the checkpoint commands share."""

from typing import Annotated

import typer

Source = Annotated[str, typer.Argument(help="A folder, a safetensors file or a name on the Hub.")]
Out = Annotated[str, typer.Argument(help="A folder, or a .safetensors file.")]
Revision = Annotated[
    str | None, typer.Option(help="A branch, tag or commit of a model on the Hub.")
]
Subfolder = Annotated[str | None, typer.Option(help="The folder inside it that holds the model.")]
File = Annotated[
    str | None, typer.Option(help="The one file to read, where a folder holds several models.")
]
Copy = Annotated[
    list[str] | None,
    typer.Option(metavar="GLOB", help="Copy these files of the source too. Repeatable."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Plan and check, and write nothing.")]
Force = Annotated[bool, typer.Option("--force", help="Write a result that would load wrongly.")]
Rehearse = Annotated[
    bool, typer.Option("--rehearse", help="Try the headers in transformers or diffusers.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint at OUT.")]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run the shards on a Dask cluster with shared storage."),
]
