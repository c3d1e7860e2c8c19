import os

# Set before JAX starts. Small test programs compile much faster without LLVM's optimisations, which
# change nothing in the HLO that tests inspect.
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_force_host_platform_device_count=4",
        "--xla_backend_optimization_level=0",
        os.environ.get("XLA_FLAGS", ""),
    ]
)
os.environ.setdefault("JAX_PLATFORMS", "cpu")
