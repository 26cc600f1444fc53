"""The environment in which a job can import `jobs/real_driver.py`."""

import shutil

from . import CACHE, TORCH_SIMULATOR

REAL_DRIVER = (CACHE / "libraries/cuda-driver/cuda-compat/libcuda.so.1").resolve()


def on_real_driver(lab):
    return {
        "SIMULATED_DRIVER": shutil.copy(TORCH_SIMULATOR / "libcuda.so.1", lab.dir / "simulated.so"),
        "LD_LIBRARY_PATH": f"{REAL_DRIVER.parent}:{TORCH_SIMULATOR}",
        "GPUSIM_DEVICES": 2,
    }
