import os
import shutil
import tempfile
from pathlib import Path

import pytest

from support.lab import Lab


def pytest_sessionstart():
    if os.geteuid() != 0:
        pytest.exit("these tests attach real probes, so they need root", returncode=1)


@pytest.fixture
def lab():
    # pytest's own folders are closed to the ordinary user whom some tests become.
    lab = Lab(Path(tempfile.mkdtemp(prefix="memprof-test-")))
    lab.folder.chmod(0o1777)
    yield lab
    lab.close()
    shutil.rmtree(lab.folder)
