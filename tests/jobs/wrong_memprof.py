"""A memprof whose JSON is wrong: it runs $REAL_MEMPROF, and the statement $FAULT on its answer."""

import json
import os
import subprocess
import sys


def damaged(text, fault):
    answer = json.loads(text)
    names = {"answer": answer}
    if "processes" in answer:
        process = answer["processes"][0]
        names |= {"process": process, "gpu": process["devices"][0], "sites": process["sites"]}
    exec(fault, names)
    return json.dumps(answer)


if __name__ == "__main__":
    output = subprocess.check_output([os.environ["REAL_MEMPROF"], *sys.argv[1:]])
    print(damaged(output, os.environ["FAULT"]))
