"""The arguments that figures pass to `memprof plot`, and the exports."""

import csv
import io
import json
from pathlib import Path

import pytest

from fakes import FakeMemprof, result, snapshot
from memprof import MemoryVisualizer

RESULTS = [result("load", 100, 500, 300)]


def read_csv(path: Path) -> list[list[str]]:
    with open(path, newline="") as file:
        return list(csv.reader(file))


def test_the_style_and_the_data_reach_the_plot_command(fake: FakeMemprof) -> None:
    visualizer = MemoryVisualizer()
    visualizer.style_config |= {"figure_size": (3, 2.5), "dpi": 71.6, "color_palette": "magma"}
    visualizer.plot_function_comparison(RESULTS, "peak_memory", save_path="out.svg")

    assert fake.flags() == {
        "output": "out.svg",
        "kind": "comparison",
        "metric": "peak_memory",
        "palette": "magma",
        "size": "3x2.5",
        "dpi": "72",
        "font-size": "10",
        "title-size": "14",
        "label-size": "12",
    }
    (profile,) = fake.inputs()
    assert [(it["peak"], it["allocated"]) for it in profile["calls"]] == [(500, 200)]
    assert [it["allocated"] for it in profile["samples"]] == [100, 500, 300]
    assert not Path(fake.commands()[0][1]).exists(), "the temporary input is deleted"


def test_each_method_draws_its_kind(fake: FakeMemprof) -> None:
    visualizer, kinds = MemoryVisualizer(), []
    for name in ["plot_memory_timeline", "plot_memory_heatmap", "create_dashboard"]:
        getattr(visualizer, name)(RESULTS)
        kinds.append(fake.flags()["kind"])

    assert kinds == ["timeline", "heatmap", "dashboard"]


@pytest.mark.parametrize(("interactive", "name"), [(True, "plot.html"), (False, "plot.png")])
def test_a_path_without_an_extension_gets_one(
    fake: FakeMemprof, interactive: bool, name: str
) -> None:
    figure = MemoryVisualizer().plot_memory_timeline(RESULTS, interactive=interactive)

    assert figure.save("plot") == Path(name) and Path(name).exists()


def test_savefig_writes_to_an_open_file(fake: FakeMemprof) -> None:
    file = io.BytesIO()
    MemoryVisualizer().plot_memory_timeline(RESULTS).savefig(file, format="svg", dpi=300)

    assert (file.getvalue(), fake.flags()["dpi"]) == (b'<plot as=".svg">', "300")


def test_a_notebook_gets_an_escaped_sandboxed_page_or_a_png(fake: FakeMemprof) -> None:
    page = MemoryVisualizer().plot_memory_timeline(RESULTS)
    image = MemoryVisualizer().plot_memory_heatmap(RESULTS)

    frame = page._repr_html_() or ""
    assert frame.startswith('<iframe sandbox="allow-scripts" ')
    assert frame.endswith(' srcdoc="&lt;plot as=&quot;.html&quot;&gt;"></iframe>')
    assert image._repr_png_() == b'<plot as=".png">'
    assert (page._repr_png_(), image._repr_html_()) == (None, None)


def test_no_data_or_a_rejected_plot_raises_at_once(fake: FakeMemprof) -> None:
    with pytest.raises(ValueError, match="there is no data"):
        MemoryVisualizer().plot_memory_timeline()
    fake.fail("memprof: error: unknown palette")
    with pytest.raises(ValueError, match=r"^unknown palette$"):
        MemoryVisualizer().plot_memory_timeline(RESULTS)


def test_a_csv_export_is_one_file_of_results_and_one_of_snapshots() -> None:
    path = MemoryVisualizer().export_data(RESULTS, [snapshot(250, 1.5)], save_path="new/run")

    (results,), (snapshots,) = (Path("new").glob(f"run_{it}_*") for it in ["results", "snapshots"])
    assert path == str(results)
    assert dict(zip(*read_csv(results))) == {
        "function_name": "load",
        "execution_time": "0.5",
        "memory_allocated": "200",
        "memory_freed": "0",
        "peak_memory": "500",
        "memory_diff": "200",
        "tensors_created": "3",
        "tensors_deleted": "2",
    }
    assert read_csv(snapshots)[1:] == [["1.5", "", "250", "900", "250", "650", "0"]]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx"])
def test_a_name_that_a_spreadsheet_would_run_is_quoted_and_a_number_is_not(name: str) -> None:
    path = MemoryVisualizer().export_data([result(name, 300, 300, 100)])

    row = dict(zip(*read_csv(Path(path))))
    assert (row["function_name"], row["memory_diff"]) == (f"'{name}", "-200")


def test_a_json_export_has_both_parts_and_their_counts() -> None:
    path = MemoryVisualizer().export_data(RESULTS, [snapshot(1), snapshot(2)], "json", "run")
    profile = json.loads(Path(path).read_text())

    assert path == f"run_{profile['metadata']['export_time']}.json"
    assert (profile["metadata"]["num_results"], profile["metadata"]["num_snapshots"]) == (1, 2)
    assert profile["results"][0]["memory_before"]["allocated_memory"] == 100
    assert [it["allocated_memory"] for it in profile["snapshots"]] == [1, 2]


def test_an_unknown_export_format_is_rejected() -> None:
    with pytest.raises(ValueError, match="'xlsx' is not a format"):
        MemoryVisualizer().export_data(RESULTS, format="xlsx")
