import gc
import importlib.metadata
import os
import signal

import pytest

# These are set before JAX starts.
flags = ["--xla_force_host_platform_device_count=4"]
jaxlib = importlib.metadata.version("jaxlib")
if os.environ.setdefault("JAX_PLATFORMS", "cpu") != "cpu":
    # The workers share the GPU. Its float32 products must keep all their bits, but JAX's setting
    # for that would switch autocast off. So cuBLAS computes them all, and is told itself.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", NVIDIA_TF32_OVERRIDE="0")
    flags += ["--xla_gpu_enable_triton_gemm=false", "--xla_gpu_deterministic_ops=true"]
elif not os.environ.get("JAXACCUM_TEST_DEFAULT_COMPILER"):
    # The tests mostly wait for small programs to compile. That is faster in one piece and without
    # LLVM's optimisations, and twice as fast with XLA's older code generator while it has one.
    flags += ["--xla_backend_optimization_level=0", "--xla_cpu_parallel_codegen_split_count=1"]
    if jaxlib.startswith("0.7."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    else:
        flags.append("--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true")
os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
os.environ["KERAS_BACKEND"] = "jax"

# Where there is a compilation cache, as with `make test`, it keeps small programs too.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

importlib.import_module("jaxaccum")  # On an old JAX, it sets a flag that must come early too.

# Tracing makes many small objects, and collecting them less often saves a sixth of the time.
gc.set_threshold(100_000, 50, 100)

# A shell starts a background job with Ctrl-C ignored, but the tests of interrupts need it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # Before the marks are read.
def pytest_collection_modifyitems(items):
    begun = set()
    for item in items:
        if item.get_closest_marker("sweep"):
            if item.function in begun:
                item.add_marker("slow")
                # A fault in these two would be a wrong gradient, so every change meets all cases.
                if item.path.parent.name not in ("passes", "gradients"):
                    item.add_marker("further")
            begun.add(item.function)
        if item.get_closest_marker("on_cpu") and os.environ["JAX_PLATFORMS"] != "cpu":
            item.add_marker(pytest.mark.skip("The limits are those of the CPU's compiler."))
