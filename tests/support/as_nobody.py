"""`unshare --mount python as_nobody.py DIR... -- COMMAND` runs COMMAND as an ordinary user.

The directories may be in root's home, so this mount namespace makes their parents searchable.
"""

import os
import pwd
import subprocess
import sys
from pathlib import Path

split = sys.argv.index("--")
directories = {Path(name).resolve(): os.open(name, os.O_PATH) for name in sys.argv[1:split]}
closed = {it for directory in directories for it in directory.parents if not it.stat().st_mode & 1}
for parent in closed - {it for it in closed if closed & set(it.parents)}:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "none", parent], check=True)
for directory, descriptor in directories.items():
    if closed & set(directory.parents):
        directory.mkdir(parents=True, exist_ok=True)
        source = f"/proc/{os.getpid()}/fd/{descriptor}"
        subprocess.run(["mount", "--no-canonicalize", "--bind", source, directory], check=True)

nobody = pwd.getpwnam("nobody")
os.setgroups([])
os.setgid(nobody.pw_gid)
os.setuid(nobody.pw_uid)
os.execvp(sys.argv[split + 1], sys.argv[split + 1 :])
