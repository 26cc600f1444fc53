"""Prints the versions of Python and the frameworks as JSON, and imports none of them."""

import json
import platform
import re
from importlib import metadata
from pathlib import Path

# The distributions, the file that says how each was built, and what that calls CUDA and ROCm.
FRAMEWORKS = {
    "torch": (["torch"], "torch/version.py", "cuda", "hip"),
    "tensorflow": (
        ["tensorflow", "tensorflow-cpu", "tensorflow-rocm", "tf-nightly"],
        "tensorflow/python/platform/build_info.py",
        "cuda_version",
        "rocm_version",
    ),
}


def describe(names: "list[str]", file: str, cuda: str, rocm: str) -> "dict[str, str] | None":
    for name in names:
        for found in metadata.distributions(name=name):
            path = Path(str(found.locate_file(file)))
            text = path.read_text() if path.is_file() else ""
            for key, label in [(cuda, "CUDA"), (rocm, "ROCm")]:
                if version := re.search(rf"\b{key}\b[^\n\d]{{1,30}}'(\d[^']*)'", text):
                    return {"version": found.version, "build": f"{label} {version[1]}"}
            return {"version": found.version, "build": "CPU"}
    return None


frameworks = {name: describe(*where) for name, where in FRAMEWORKS.items()}
print(json.dumps({"python": platform.python_version(), **frameworks}))
