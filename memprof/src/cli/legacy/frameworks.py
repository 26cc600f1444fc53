"""Prints the versions of Python and the frameworks, and imports none of them."""

import platform
import re
from importlib import metadata
from pathlib import Path

# The distributions, the file that says how each was built, and what that calls CUDA and ROCm.
FRAMEWORKS = {
    "PyTorch": (["torch"], "torch/version.py", "cuda", "hip"),
    "TensorFlow": (
        ["tensorflow", "tensorflow-cpu", "tensorflow-rocm", "tf-nightly"],
        "tensorflow/python/platform/build_info.py",
        "cuda_version",
        "rocm_version",
    ),
}


def describe(names: "list[str]", file: str, cuda: str, rocm: str) -> str:
    for name in names:
        for found in metadata.distributions(name=name):
            path = Path(str(found.locate_file(file)))
            text = path.read_text() if path.is_file() else ""
            for key, label in [(cuda, "CUDA"), (rocm, "ROCm")]:
                if version := re.search(rf"\b{key}\b[^\n\d]{{1,30}}'(\d[^']*)'", text):
                    return f"{found.version} ({label} {version[1]} build)"
            return f"{found.version} (CPU build)"
    return "not installed"


print("Python Version:", platform.python_version())
for framework, where in FRAMEWORKS.items():
    print(f"{framework} Version:", describe(*where))
