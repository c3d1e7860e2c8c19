import gc
import importlib.metadata
import os
import signal

# Set before JAX starts. The tests mostly wait for small programs to compile, which is faster
# without LLVM's optimisations, and up to JAX 0.10 twice as fast with XLA's older code generator.
flags = ["--xla_force_host_platform_device_count=4"]
if os.environ.setdefault("JAX_PLATFORMS", "cpu") == "cpu":
    flags.append("--xla_backend_optimization_level=0")
else:  # The workers share a GPU, whose float32 products keep only ten bits by default.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_DEFAULT_MATMUL_PRECISION="highest")
if importlib.metadata.version("jaxlib").startswith(("0.7.", "0.10.")):
    flags.append("--xla_cpu_use_fusion_emitters=false")
# On a CPU with bfloat16 units, it refuses some products. docs/precision.md tells users the same.
if importlib.metadata.version("jaxlib").startswith("0.7."):
    flags.append("--xla_cpu_use_xnnpack=false")
os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
os.environ["KERAS_BACKEND"] = "jax"

# Where there is a compilation cache, as with `make test`, it keeps small programs too.
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

# Tracing makes many small objects, and collecting them less often saves a sixth of the time.
gc.set_threshold(100_000, 50, 100)

# A shell starts a background job with Ctrl-C ignored, but the tests of interrupts need it.
signal.signal(signal.SIGINT, signal.default_int_handler)
