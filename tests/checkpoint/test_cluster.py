"""`--scheduler`: clusters that work, that break, and that are not there."""

import os
import signal
import socket
import sys
from types import SimpleNamespace

import dask
import distributed
import pytest

from fp8kit import checkpoint
from fp8kit.checkpoint._writing import cluster as connection

from support.checkpoints import files_in, write_llama
from support.commands import command, process


@pytest.fixture
def source(tmp_path):
    return write_llama(tmp_path / "source", layers=1, shards=3)


@pytest.fixture
def wanted(source, tmp_path):
    checkpoint.quantize(source, tmp_path / "wanted")
    return files_in(tmp_path / "wanted")


@pytest.mark.heavy
def test_a_cluster_outlives_a_killed_worker(source, wanted, tmp_path):
    victim = tmp_path / "victim"

    def arm():
        """The first worker to flush a shard dies instead, with the shard's data written."""
        fsync = os.fsync

        def mortal(descriptor):
            if os.fstat(descriptor).st_size < 100_000:
                return fsync(descriptor)
            try:
                victim.touch(exist_ok=False)
            except FileExistsError:
                return fsync(descriptor)
            return os.kill(os.getpid(), signal.SIGKILL)

        os.fsync = mortal

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        client.run(arm)
        done = command(
            "quantize", source, tmp_path / "out", "--scheduler", cluster.scheduler_address
        )
    assert done.returncode == 0, done.stderr
    assert victim.exists()
    assert files_in(tmp_path / "out") == wanted
    assert "Worst error: 2." in done.stdout


@pytest.mark.parametrize("address", ["foo://", "tcp://127.0.0.1:abc"])
def test_a_malformed_address_ends_the_command(source, tmp_path, address):
    done = process("quantize", source, tmp_path / "out", "--scheduler", address, timeout=60)
    assert done.returncode == 1
    assert done.stderr.startswith(f"fp8kit: error: no Dask scheduler is at '{address}'")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("listening", [False, True])
def test_a_port_that_never_answers(source, tmp_path, monkeypatch, listening):
    monkeypatch.setattr(connection, "_PATIENCE", 0.5)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listening:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(checkpoint.CheckpointError, match=r"no answer in 0\.5 s"):
            checkpoint.quantize(source, tmp_path / "out", scheduler=address)


def test_a_worker_is_no_scheduler(source, tmp_path):
    options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(n_workers=1, dashboard_address=None, **options) as cluster,
        pytest.raises(checkpoint.CheckpointError, match="it is a Worker"),
    ):
        checkpoint.quantize(source, tmp_path / "out", scheduler=cluster.workers[0].address)


def test_a_scheduler_that_goes_away(source, wanted, tmp_path):
    out = tmp_path / "out"
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "2s"}),
        distributed.LocalCluster(n_workers=0, dashboard_address=None) as cluster,
    ):

        class Quit(distributed.SchedulerPlugin):
            def update_graph(self, scheduler, **details):
                if len(scheduler.tasks) == 3:
                    scheduler.loop.add_callback(scheduler.close)

        cluster.scheduler.add_plugin(Quit())
        with pytest.raises(checkpoint.CheckpointError, match="went away; the same command resumes"):
            checkpoint.quantize(source, out, scheduler=cluster.scheduler_address)
    checkpoint.quantize(source, out)
    assert files_in(out) == wanted


def test_workers_with_another_fp8kit_or_none(source, tmp_path):
    def install(module):
        sys.modules["fp8kit"] = module

    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        for module, has in ((None, "no fp8kit"), (SimpleNamespace(__version__=0), "fp8kit 0")):
            client.run(install, module)
            address = cluster.scheduler_address
            done = process("quantize", source, tmp_path / "out", "--scheduler", address, timeout=30)
            assert f"has {has}: install fp8kit" in done.stderr
    assert not (tmp_path / "out").exists()


def test_without_dask(source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(checkpoint.CheckpointError, match="pip install distributed"):
        checkpoint.quantize(source, tmp_path / "out", scheduler="foo://")
