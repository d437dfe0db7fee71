"""The arguments and options that commands share."""

from typing import Annotated, get_args

import typer

# The headings of the help, which shows them in the order of their first options.
READING = "Reading the source"
WRITING = "Writing the result"


def one_of(choices: object) -> str:
    """A `Literal`'s values, for a help text. In the column of types they would crowd it out."""
    *most, last = get_args(choices)
    return f"One of {', '.join(most)} or {last}"


Source = Annotated[str, typer.Argument(help="A folder, a safetensors file or a name on the Hub.")]
Out = Annotated[str, typer.Argument(help="The folder or .safetensors file to write.")]
Revision = Annotated[
    str | None,
    typer.Option(
        metavar="REV", help="A branch, tag or commit on the Hub.", rich_help_panel=READING
    ),
]
Subfolder = Annotated[
    str | None,
    typer.Option(
        metavar="DIR",
        help="The folder that holds the model, such as a pipeline's transformer.",
        rich_help_panel=READING,
    ),
]
File = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="The one file to read, where a folder holds several models.",
        rich_help_panel=READING,
    ),
]
Copy = Annotated[
    list[str] | None,
    typer.Option(
        metavar="GLOB",
        help="Copy these files of the source too. Repeatable.",
        rich_help_panel=WRITING,
    ),
]
DryRun = Annotated[
    bool,
    typer.Option("--dry-run", help="Plan and check, and write nothing.", rich_help_panel=WRITING),
]
Force = Annotated[
    bool,
    typer.Option(
        "--force", help="Write a result that would load wrongly.", rich_help_panel=WRITING
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace a checkpoint at OUT.", rich_help_panel=WRITING)
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Run the shards on a Dask cluster with shared storage.",
        rich_help_panel=WRITING,
    ),
]
