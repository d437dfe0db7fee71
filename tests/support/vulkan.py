"""Runs shaders on lavapipe, Mesa's Vulkan driver for the CPU, and finds the SPIR-V tools."""

import functools
import struct
import subprocess

import numpy as np
import pytest

from support import inputs, oracle
from support.needs import tool

FILLER = 0xA5


@functools.cache
def _lavapipe():
    wgpu = pytest.importorskip("wgpu")
    from wgpu.backends.wgpu_native.extras import set_instance_extras

    set_instance_extras(backends=["Vulkan"])
    for adapter in wgpu.gpu.enumerate_adapters_sync():
        if "llvmpipe" in adapter.info["device"]:
            return adapter.request_device_sync()
    return None


def device():
    return _lavapipe() or pytest.skip("lavapipe (Debian's mesa-vulkan-drivers) is not installed")


def require_float8_tools():
    """Skips unless glslang and SPIRV-Tools know the extension, which distributions' may not."""
    shader = "#version 450\n#extension GL_EXT_float_e4m3 : require\nvoid main() {}"
    for name, options, text in (
        ("glslang", ["-V", "--stdin", "-S", "comp", "-o", "/dev/null"], shader),
        ("spirv-as", ["-o", "-", "-"], "OpCapability Float8EXT"),
    ):
        done = subprocess.run([tool(name), *options], input=text.encode(), capture_output=True)
        if done.returncode:
            pytest.skip(f"{name} is too old for SPV_EXT_float8; conda-forge's has it")


def validated(module):
    """The module's assembly, once spirv-val has passed it."""
    subprocess.run([tool("spirv-val"), "--target-env", "vulkan1.0", "-"], input=module, check=True)
    return subprocess.check_output([tool("spirv-dis"), "-"], input=module).decode()


class Shader:
    """A pipeline. Each call also checks that no byte after the last element is written."""

    def __init__(self, module, dtype):
        self.device, self.dtype = device(), np.dtype(dtype)
        stage = {"module": self.device.create_shader_module(code=module), "entry_point": "main"}
        self.pipeline = self.device.create_compute_pipeline(layout="auto", compute=stage)

    def __call__(self, x, seed=0, offset=0, workgroups=None):
        size = x.size * self.dtype.itemsize
        contents = (
            (x.tobytes() + bytes([FILLER]) * (4 - x.nbytes % 4), "STORAGE"),
            (bytes([FILLER]) * (size // 4 * 4 + 32), "STORAGE|COPY_SRC"),
            (struct.pack("<QQI12x", seed, offset, x.size), "UNIFORM"),
        )
        buffers = [self.device.create_buffer_with_data(data=d, usage=use) for d, use in contents]
        bindings = self.device.create_bind_group(
            layout=self.pipeline.get_bind_group_layout(0),
            entries=[{"binding": i, "resource": {"buffer": b}} for i, b in enumerate(buffers)],
        )
        commands = self.device.create_command_encoder()
        compute = commands.begin_compute_pass()
        compute.set_pipeline(self.pipeline)
        compute.set_bind_group(0, bindings)
        compute.dispatch_workgroups(workgroups or min(x.size // 256 + 1, 65535))
        compute.end()
        self.device.queue.submit([commands.finish()])
        written = np.frombuffer(self.device.queue.read_buffer(buffers[1]), np.uint8)
        assert (written[size:] == FILLER).all(), "the shader wrote past the last element"
        return written[:size].view(self.dtype)


def hard_inputs(format, source):
    """Every 16-bit input. In float32: the edges, values across the range, and random bits."""
    if source != "float32":
        return inputs.accepted(inputs.all_16_bit(source), format)
    rng = np.random.default_rng(0)
    spread = np.clip(inputs.spread_out(rng, 30000, format), -3e38, 3e38).astype(np.float32)
    anything = rng.integers(0, 2**32, 30000, np.uint32).view(np.float32)
    x = np.concatenate([inputs.edges(format, np.float32), spread, anything])
    return inputs.accepted(x, format)


def stochastic_thresholds(format, seed):
    """float32 values that their own random bits just round up, or just do not, and their codes."""
    steps, index = oracle.ladder(format), np.arange(2048)
    below = np.where(index % 4 < 2, 0, index // 4 % (len(steps) - 2))
    position = 1 - oracle.random_bits(seed, 0, index.shape) / 65536
    x = (steps[below] + position * np.diff(steps)[below]).astype(np.float32)
    up = index % 2 == 1
    return np.where(up, x, np.nextafter(x, np.float32(0))), (below + up).astype(np.uint8)
