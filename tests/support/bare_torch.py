"""Makes an older wheel's `libc10_cuda.so` loadable, for `jobs/bare_allocator.py`."""

import json
import re

from . import CACHE, JOBS

BACKEND = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"


def prepare(lab, version, more_methods=()):
    library = CACHE / f"libraries/torch-{version}/libc10_cuda.so"
    needed = re.findall(r" (cuda\w+)@(\S+)", lab.call("nm", "-Du", library).stdout)
    name = needed[0][1]
    stubs = [f"__attribute__((weak)) int {function}() {{ return 0; }}" for function, _ in needed]
    sources = [JOBS / "bare_runtime.c", lab.script("\n".join(stubs), "stubs.c")]
    versions = lab.script(f"{name} {{ global: *; }};", "versions.map")
    link = f"-Wl,-soname,{name},--version-script,{versions}"
    lab.call("cc", "-shared", "-fPIC", "-o", name, *sources, link)

    symbols = lab.call("nm", library).stdout

    def address(pattern):
        return int(re.search(rf"^(\w+) \w {pattern}$", symbols, re.MULTILINE)[1], 16)

    methods = {
        method: address(rf"\w+NativeCachingAllocator{len(method)}{method}E\w+") - address(BACKEND)
        for method in ["init", "raw_alloc", "raw_delete", *more_methods]
    }
    setup = {"runtime": str(lab.dir / name), "library": str(library), "backend": BACKEND}
    lab.env["BARE_TORCH"] = json.dumps(setup | {"at": methods})
