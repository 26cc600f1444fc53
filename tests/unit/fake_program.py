"""Stands in for the `memprof` binary. `fakes.FakeMemprof` installs it and supplies its output."""

import json
import sys
from pathlib import Path

STATE = Path(sys.argv[0]).parent


def log(name: str, entry: object) -> None:
    with open(STATE / f"{name}.jsonl", "a") as file:
        print(json.dumps(entry), file=file)


def response(name: str) -> str:
    """A `.once` file takes priority, for one response."""
    if (error := STATE / "error").exists():
        sys.exit(error.read_text())
    if (once := STATE / f"{name}.once").exists():
        text = once.read_text()
        once.unlink()
        return text
    return (STATE / name).read_text()


def main(command: str, *arguments: str) -> None:
    if arguments[:1] != ("record",):
        log("commands", [command, *arguments])
    if command == "serve":
        sys.stdin.readline()
        for request in map(json.loads, sys.stdin):
            log("requests", request)
            if not (STATE / "hangs").exists():
                print(response(request["op"]), flush=True)
        return
    if command == "package" and arguments[0] == "record":
        Path(arguments[1]).write_text(sys.stdin.read())
        return
    if command in ("analyze", "plot"):
        log("inputs", json.loads(Path(arguments[0]).read_text()))
    print(response(command))
    if command == "plot":
        output = Path(arguments[1].removeprefix("--output="))
        output.write_text(f'<plot as="{output.suffix}">')


if __name__ == "__main__":
    main(*sys.argv[1:])
