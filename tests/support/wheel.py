"""Installs the wheel into a clean environment."""

import sys
from pathlib import Path

from . import DIST

WHEEL = "*-manylinux_2_28_x86_64.whl"


def install(lab, python, extras=""):
    """Returns the new environment's `bin`. It borrows only the framework that `python` has."""
    (wheel,), venv = DIST.glob(WHEEL), lab.dir / "venv"
    lab.call(python, "-m", "venv", "--without-pip", venv)
    for site_packages in Path(python).parent.parent.glob("lib/python3.*/site-packages"):
        (next(venv.glob("lib/*/site-packages")) / "framework.pth").write_text(str(site_packages))
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    installed = lab.call(*pip, "install", "-q", "--no-index", f"{wheel}{extras}")
    assert "does not provide the extra" not in installed.stderr
    return venv / "bin"
