"""Checks memprof on a real GPU, against PyTorch's own records and NVML.

It needs only Python and PyTorch. Run it as root on a GPU that nothing else is using, since one
check fills it. Without eBPF, the checks use memprof's preloaded library.
"""

import argparse
import shutil
import signal
import sys
import time
import traceback
import zipfile
from collections import Counter
from pathlib import Path

from archive import Archive
from checks import CHECKS
from evidence import Evidence, Failed, NotRun
from harness import OUT_OF_TIME, Harness, time_limit, unpacked
from machine import describe_machine
from scenarios import SCENARIOS

PASSED, FAILED, NOT_RUN = OUTCOMES = "passed", "FAILED", "not run"
# Stopping a check's processes and packing its files must fit in the limit too.
CLOSING_SECONDS = 20


def parse_arguments():
    parser = argparse.ArgumentParser(prog="gpu-check.pyz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CHECK", help=f"[default: {', '.join(CHECKS)}]")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("-o", "--output", type=Path, metavar="DIR", help="write the archive here")
    mode.add_argument(
        "--recheck", type=Path, metavar="ARCHIVE", help="judge an archive again, without a GPU"
    )
    parser.add_argument(
        "--memprof", type=Path, metavar="FILE", help="check this program, not the one inside"
    )
    parser.add_argument(
        "--time-limit", type=float, default=480, metavar="S", help="for the whole [default: 480]"
    )
    parser.add_argument(
        "--timeout", type=float, default=100, metavar="S", help="for each check [default: 100]"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CHECKS):
        parser.error(f"there is no check called {', '.join(sorted(unknown))}")
    return arguments


def judge(check, evidence, timeout, deadline):
    """Returns the outcome, and what was found."""
    try:
        with time_limit(timeout, deadline):
            return PASSED, check(evidence)
    except NotRun as reason:
        return NOT_RUN, str(reason)
    except Failed as reason:
        return FAILED, str(reason)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return FAILED, f"{error!r} at {Path(place.filename).name}:{place.lineno}"


def run_checks(arguments, harness, archive):
    evidence = Evidence(harness, SCENARIOS if archive else None)
    outcomes, lines = dict.fromkeys(arguments.names or CHECKS, NOT_RUN), []
    was_cut_short = False

    def say(line):
        lines.append(line)
        print(line, flush=True)

    try:
        for name in outcomes:
            began = time.monotonic()
            outcome, detail = judge(CHECKS[name], evidence, arguments.timeout, harness.deadline)
            outcomes[name] = outcome
            was_cut_short |= detail == OUT_OF_TIME
            say(f"{name:18}{outcome:8}{time.monotonic() - began:4.0f} s  {detail}")
            harness.stop_all()
            if archive:
                archive.add_new_files()
    finally:
        counts = Counter(outcomes.values())
        say("\n" + ", ".join(f"{counts[it]} {it}" for it in OUTCOMES))
        (harness.evidence / "outcomes.txt").write_text("\n".join(lines) + "\n")
    return counts[PASSED] > 0 and counts[FAILED] == 0 and not was_cut_short


def main():
    arguments, archive = parse_arguments(), None
    deadline = time.monotonic() + arguments.time_limit - CLOSING_SECONDS
    for number in [signal.SIGTERM, signal.SIGHUP]:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    if arguments.output:
        arguments.output.mkdir(parents=True, exist_ok=True)
    with unpacked(Path(sys.path[0]), arguments.memprof, arguments.output) as (directory, memprof):
        harness = Harness(directory, memprof, deadline)
        try:
            if arguments.recheck:
                with zipfile.ZipFile(arguments.recheck) as stored:
                    stored.extractall(harness.evidence)
            else:
                archive = Archive(arguments.output, harness.evidence)
                shutil.copy(harness.jobs, harness.evidence)
                print(describe_machine(harness), flush=True)
            return run_checks(arguments, harness, archive)
        finally:
            harness.stop_all()
            if archive:
                archive.add_new_files()
                print(f"The evidence is in {archive.path}")


try:
    sys.exit(0 if main() else 1)
except (OSError, zipfile.BadZipFile, Failed) as error:
    sys.exit(f"gpu-check: {error}")
except KeyboardInterrupt:
    sys.exit(128 + signal.SIGINT)
