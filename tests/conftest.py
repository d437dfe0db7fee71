import gc
import importlib.metadata
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from fp8kit._backends.native import _core, runtime

from support import quick, remote
from support.needs import tool
from support.products import features_of

if "PYTEST_XDIST_WORKER" in os.environ:  # torch's threads would spin on the other workers' cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile fp8kit again

# The core's tests need no torch.
if any(importlib.metadata.distributions(name="torch")):
    import torch

    # Triton reads this as it is imported, which collecting any test of transformers may cause.
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
else:

    class _NoTorch:
        """Or the folder tests/torch would be imported by that name.

        None in `sys.modules` would not do, since array-api-compat takes any entry for the module.
        """

        @staticmethod
        def find_spec(name, path=None, target=None):
            if name == "torch":
                raise ModuleNotFoundError("No module named 'torch'", name=name)

    sys.meta_path.insert(0, _NoTorch)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

HERE = _core.instruction_sets()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="every case, not the quick run's sample")


def _is_quick(config):
    """Whoever names files, markers, keywords or the last failures gets all that they match."""
    asked = (config.getoption(name, None) for name in ("all", "keyword", "lf", "stepwise"))
    is_usual = config.option.markexpr == "not slow" and config.args_source.name == "TESTPATHS"
    return is_usual and not any(asked)


def pytest_report_header(config):
    return "a quick sample of the tests: --all runs every case" if _is_quick(config) else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if _is_quick(config):
        items[:], rest = quick.split(items)
        config.hook.pytest_deselected(items=rest)
    # torch, JAX and transformers hold millions of objects, which each collection would visit.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A worker takes whole runs of tests, so few models and programs are built twice."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.option.dist == "load" else None


def _paths():
    yield from (pytest.param((name, None), id=name) for name in HERE)
    if "neon" not in HERE:
        yield pytest.param(("neon", "arm64"), id="neon-qemu", marks=pytest.mark.heavy)
    yield pytest.param((HERE[0], "clang"), id=f"{HERE[0]}-clang", marks=pytest.mark.slow)
    for name in HERE:
        yield pytest.param((name, "sanitized"), id=f"{name}-sanitized", marks=pytest.mark.slow)


@pytest.fixture(scope="session")
def remote_core():
    """Starts each build of the core once."""
    started = {}

    def start(kind):
        if kind not in started:
            emulator = [tool("qemu-aarch64")] if kind == "arm64" else []
            driver = remote.build(kind)
            started[kind] = driver and remote.RemoteCore(*emulator, driver)
        assert started[kind], f"the {kind} build failed; the first test that needed it shows why"
        return started[kind]

    yield start
    for core in filter(None, started.values()):
        core.close()


@pytest.fixture
def use_isa(monkeypatch, remote_core):
    """Switches to an instruction set, in this process or in one of `remote.BUILDS`."""

    def use(name, kind):
        available = HERE
        if kind:
            core = remote_core(kind)
            available = core.instruction_sets
            for function in "run", "multiply", "quantize_both":
                monkeypatch.setattr(_core, function, getattr(core, function))
        if name not in available:
            pytest.skip(f"this CPU has no {name}")
        monkeypatch.setattr(runtime, "isa", available.index(name))
        monkeypatch.setattr(_core, "product_features", lambda isa: features_of(name))

    return use


@pytest.fixture(params=list(_paths()))
def isa(request, use_isa):
    """Runs the test once on each instruction set."""
    use_isa(*request.param)


def _forbid_skip(report, allowed):
    if report.skipped and os.environ.get("CI") and not allowed:
        report.outcome = "failed"
        report.longrepr = f"only GPU tests may skip in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip((yield), item.get_closest_marker("gpu"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _forbid_skip((yield), False)
