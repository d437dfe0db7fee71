"""A Dask cluster as an executor, with its failures put into words."""

import asyncio
import contextlib
import importlib
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor, ThreadPoolExecutor
from typing import Any

from fp8kit.checkpoint._results import CheckpointError

_PATIENCE = 10  # seconds for a scheduler to answer
_RESUMES = "the same command resumes"


@contextlib.contextmanager
def connect(address: str) -> Iterator[Executor]:
    """The executor of the scheduler at an address."""
    try:
        import distributed
    except ImportError:
        raise CheckpointError("`scheduler` needs Dask: pip install distributed") from None
    dask: Any = distributed
    _require_scheduler(dask, address)
    with dask.Client(address, set_as_default=False) as client:
        _require_same_fp8kit(client)
        try:
            yield client.get_executor(pure=False)
        except dask.KilledWorker as error:
            raise CheckpointError(f"workers kept dying; {_RESUMES}. {error}") from None
        except CancelledError:
            raise CheckpointError(f"the scheduler at {address} went away; {_RESUMES}") from None


def _require_scheduler(dask: Any, address: str) -> None:
    """A Client waits forever on a silent port, and one with a malformed address hangs at exit."""

    async def identify() -> Any:
        options = dask.Security().get_connection_args("client")
        async with asyncio.timeout(_PATIENCE), dask.rpc(address, connection_args=options) as peer:
            return (await peer.identity())["type"]

    try:
        with ThreadPoolExecutor(1) as thread:  # in a notebook, this thread's event loop is taken
            kind = thread.submit(asyncio.run, identify()).result()
    except Exception as error:  # another service's reply can raise anything
        reason = str(error) or f"no answer in {_PATIENCE} s"
        raise CheckpointError(f"no Dask scheduler is at {address!r}: {reason}") from None
    if kind != "Scheduler":
        raise CheckpointError(f"no Dask scheduler is at {address!r}: it is a {kind}")


def _require_same_fp8kit(client: Any) -> None:
    """A worker that cannot unpickle a job shuts down, and the job then waits forever."""

    def installed() -> str:  # nested, so that it is pickled by value
        try:
            return f"fp8kit {importlib.import_module('fp8kit').__version__}"
        except ImportError:
            return "no fp8kit"

    ours = installed()
    found = {"the scheduler": client.run_on_scheduler(installed), **client.run(installed)}
    for where, theirs in found.items():
        if theirs != ours:
            raise CheckpointError(f"{where} has {theirs}: install {ours} on the whole cluster")
