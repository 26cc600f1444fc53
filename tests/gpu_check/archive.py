"""The zip file of evidence. It is whole after each check, so a kill loses only the current one."""

import os
import tempfile
import time
import zipfile
from pathlib import Path


class Archive:
    def __init__(self, directory, source):
        prefix = time.strftime("gpu-check-%Y%m%d-%H%M%S-")
        # Recordings have command lines and source text, so the file is private.
        descriptor, path = tempfile.mkstemp(".zip", prefix, directory)
        if os.geteuid() == 0 and "SUDO_UID" in os.environ:
            os.fchown(descriptor, int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"]))
        self.file, self.path = os.fdopen(descriptor, "r+b"), Path(path)
        self.source, self.added = source, set()

    def add_new_files(self):
        files = {it for it in self.source.rglob("*") if it.is_file()} - self.added
        with zipfile.ZipFile(self.file, "a", zipfile.ZIP_DEFLATED, strict_timestamps=False) as out:
            for path in sorted(files):
                out.write(path, path.relative_to(self.source))
        self.file.flush()
        self.added |= files
