"""The Windows program under Wine. The Linux program's output is the oracle."""

import gzip
import json
import os
import re
import shutil
import subprocess

import pytest
from PIL import Image
from pyarrow import parquet

from support import LAPTOPS, TESTS
from support.dashboard import unpacked
from support.lab import new_lab, wait_until
from support.tmux import Tmux

pytestmark = pytest.mark.full

OLD, NEW = RECORDINGS = ["format-1.memprof", "format-2.memprof"]
WINDOWS = ["wine", LAPTOPS / "memprof.exe"]
FILE_COMMANDS = {"analyze", "whatif", "compare", "plot", "export", "top", "completions", "help"}


@pytest.fixture(scope="module")
def wine():
    """The variables for a Wine of these tests' own, which stays up between commands."""
    with new_lab() as lab:
        env = {
            "WINEPREFIX": str(lab.dir / "wine"),
            "WINEDEBUG": "-all",
            # Wine would otherwise offer to download .NET and a browser engine.
            "WINEDLLOVERRIDES": "mscoree,mshtml=",
        }
        os.mkdir(env["WINEPREFIX"])
        # Wine's services inherit these streams, so a pipe would never close.
        quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
        try:
            for command in [["wineserver", "--persistent"], ["wine", "wineboot", "--init"]]:
                assert lab.start(*command, env=env, **quiet).wait() == 0
            library = lab.dir / "wine/drive_c/windows/system32/bcryptprimitives.dll"
            if not library.exists():
                source = TESTS / "support/process_prng.c"
                lab.call("x86_64-w64-mingw32-gcc", "-shared", "-o", library, source)
            yield env
        finally:
            lab.call("wineserver", "--kill", env=env)


@pytest.fixture
def laptop(lab, wine):
    lab.env |= wine
    for name in RECORDINGS:
        shutil.copy(TESTS.parent / "memprof/tests" / name, lab.dir)
    return lab


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def contents(path):
    """The two builds compress differently."""
    if path.suffix == ".html":
        return unpacked(path)
    if path.suffix == ".png":
        return Image.open(path).tobytes()
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def commands_in(help_text):
    listed = help_text.split("Commands:\n")[1].split("\n\n")[0]
    return set(re.findall(r"^  (\w+)", listed, re.MULTILINE))


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (f"analyze {OLD}", 0),
        (f"analyze {NEW} --full --optimize --tensors", 0),
        (f"analyze {OLD} {NEW} --format json --blocks --timeline", 0),
        (f"analyze {NEW} --fail-on out_of_memory", 2),
        (f"compare {OLD} {NEW}", 0),
        (f"whatif {OLD} --capacity 24GiB", 0),
        (f"whatif {NEW} --alloc-conf expandable_segments:True --format json", 0),
        (f"export {NEW} --format csv --output -", 0),
    ],
)
def test_a_report_is_the_same_as_on_linux(laptop, command, code):
    windows = laptop.call(*WINDOWS, *command.split(), code=code)
    linux = laptop.memprof(*command.split(), code=code)

    assert "gpu:0" in linux.stdout
    assert (windows.stdout, windows.stderr) == (linux.stdout, linux.stderr)


@pytest.mark.parametrize(
    ("command", "extension"),
    [(f"plot {NEW}", "html"), (f"compare {OLD} {NEW}", "svg")]
    + [(f"plot {OLD} --kind timeline", it) for it in ["svg", "png"]]
    + [(f"export {NEW}", it) for it in ["csv", "json", "parquet", "pftrace", "pb.gz", "pickle"]],
)
def test_a_written_file_is_the_same_as_on_linux(laptop, command, extension):
    windows, linux = laptop.dir / f"windows.{extension}", laptop.dir / f"linux.{extension}"
    windows.write_text("an older output")
    laptop.call(*WINDOWS, *command.split(), "--output", windows_path(windows))
    laptop.memprof(*command.split(), "--output", linux)

    assert linux.stat().st_size > 500
    assert contents(windows) == contents(linux)


@pytest.mark.parametrize("directory", ["my runs/50% #1 层", "/".join(["long" * 20] * 4)])
def test_a_path_may_have_a_drive_any_characters_and_any_length(laptop, directory):
    (laptop.dir / directory).mkdir(parents=True)
    path = windows_path(shutil.copy(laptop.dir / NEW, laptop.dir / directory))
    report = laptop.call(*WINDOWS, "analyze", path).stdout

    quoted = f'"{path}"' if " " in path else path
    assert report == laptop.memprof("analyze", NEW).stdout.replace(NEW, quoted)


def test_a_pattern_is_expanded_as_a_linux_shell_would(laptop):
    summary = json.loads(laptop.call(*WINDOWS, "analyze", "*.memprof", "--format", "json").stdout)

    assert [it["path"] for it in summary["recordings"]] == RECORDINGS


def test_an_output_may_be_a_new_directory_or_a_device(laptop):
    laptop.call(*WINDOWS, "export", NEW, "--format", "parquet", "--output", "lake\\")
    (partition,) = laptop.dir.glob("lake/host=node-1/date=*/*.parquet")
    assert parquet.read_metadata(partition).num_rows > 0

    before = set(laptop.dir.iterdir())
    assert laptop.call(*WINDOWS, "analyze", NEW, "--output", "NUL").stdout == ""
    assert set(laptop.dir.iterdir()) == before


def test_an_input_is_not_replaced_under_another_spelling(laptop):
    samples = {"memory_usage": [1, 2], "timestamps": [1_700_000_000, 1_700_000_001]}
    laptop.script(json.dumps(samples), "events.json")
    for name in ["events.json", NEW]:
        before = (laptop.dir / name).read_bytes()
        refused = laptop.call(*WINDOWS, "analyze", name, "--output", f".\\{name.upper()}", code=1)
        assert "would replace it" in refused.stderr
        assert (laptop.dir / name).read_bytes() == before


def test_each_other_command_says_that_it_needs_linux(laptop):
    help_text = laptop.call(*WINDOWS, "--help").stdout
    others = commands_in(laptop.memprof("--help").stdout) - FILE_COMMANDS
    assert commands_in(help_text) == FILE_COMMANDS and "run" in others
    assert others <= set(re.findall(r"\w+", help_text.split("need Linux")[1]))

    with_flags = [["run", "-o", "a.memprof", "--", "python", "-V"], ["track", "--help"]]
    for arguments in [*([name] for name in others), *with_flags, ["top"]]:
        message = laptop.call(*WINDOWS, *arguments, code=1).stderr
        assert f"`memprof {arguments[0]}` needs Linux" in message and "copy the" in message
    assert "needs Linux" in laptop.call("wine", LAPTOPS / "gpumemprof.exe", "info", code=1).stderr


def test_top_draws_a_recording_and_takes_keys(laptop):
    """Wine's console counts escape sequences as text, so the screen's layout cannot be compared."""
    tmux = Tmux(laptop, columns=120, rows=40)
    try:
        tmux.run(*WINDOWS, "top", NEW)
        tmux.wait_for("gpu:0", "train.py")
        tmux.press("p")
        (saved,) = wait_until(lambda: list(laptop.dir.glob("memprof-top-*.html")), "the dashboard")
        tmux.press("q")
        tmux.wait_for("exit 0")
    finally:
        tmux.close()

    laptop.memprof("plot", NEW, "--output", "linux.html")
    assert contents(saved) == contents(laptop.dir / "linux.html")
    assert "needs a terminal" in laptop.call(*WINDOWS, "top", NEW, code=1).stderr
