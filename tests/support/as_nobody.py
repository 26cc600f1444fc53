"""`unshare --mount python as_nobody.py FOLDER... -- COMMAND` runs it as an ordinary user.

The folders may lie in root's home, so in this mount namespace the ways to them are opened.
"""

import os
import pwd
import subprocess
import sys
from pathlib import Path

split = sys.argv.index("--")
folders = {Path(name).resolve(): os.open(name, os.O_PATH) for name in sys.argv[1:split]}
closed = {it for folder in folders for it in folder.parents if not it.stat().st_mode & 1}
for parent in closed - {it for it in closed if closed & set(it.parents)}:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "none", parent], check=True)
for folder, descriptor in folders.items():
    if closed & set(folder.parents):
        folder.mkdir(parents=True, exist_ok=True)
        source = f"/proc/{os.getpid()}/fd/{descriptor}"
        subprocess.run(["mount", "--no-canonicalize", "--bind", source, folder], check=True)

nobody = pwd.getpwnam("nobody")
os.setgroups([])
os.setgid(nobody.pw_gid)
os.setuid(nobody.pw_uid)
os.execvp(sys.argv[split + 1], sys.argv[split + 1 :])
