"""A plot that can be saved in any format, and shows in a notebook."""

from __future__ import annotations

import html
import os
import sys
import tempfile
import webbrowser
from pathlib import Path
from typing import Any, BinaryIO, Union

from . import _profile, _program

PathLike = Union[str, os.PathLike[str]]


def default_style() -> dict[str, Any]:
    return {
        "figure_size": (12, 8),
        "dpi": 100,
        "color_palette": "viridis",
        "font_size": 10,
        "title_size": 14,
        "label_size": 12,
    }


class Figure:
    def __init__(
        self,
        profile: dict[str, Any],
        kind: str,
        style: dict[str, Any],
        interactive: bool,
        save_path: PathLike | None = None,
        metric: str = "memory_allocated",
    ) -> None:
        self.kind, self.interactive = kind, interactive
        self._profile, self._metric, self._style = profile, metric, default_style() | style
        # Draw even with no path, so that bad data or a bad style raises here.
        if save_path is None:
            self._draw("html" if kind == "dashboard" else "svg")
        else:
            self.save(save_path)

    def save(self, path: PathLike, dpi: float | None = None, **_: object) -> Path:
        """The file extension selects the format: html, png or svg."""
        path = Path(path)
        if not path.suffix:
            path = path.with_suffix(".html" if self.interactive else ".png")
        style = self._style
        flags = {
            "output": path,
            "kind": self.kind,
            "metric": self._metric,
            "palette": style["color_palette"],
            "size": "{}x{}".format(*style["figure_size"]),
            "dpi": round(dpi or style["dpi"]),
            "font-size": style["font_size"],
            "title-size": style["title_size"],
            "label-size": style["label_size"],
        }
        try:
            with _profile.recording(self._profile) as file:
                _program.run("plot", file, *(f"--{name}={value}" for name, value in flags.items()))
        except _program.MemprofError as error:
            raise ValueError(str(error)) from None
        return path

    def savefig(
        self, fname: PathLike | BinaryIO, format: str = "png", dpi: float | None = None, **_: object
    ) -> None:
        """Saves to a path or, as in Matplotlib, to an open file."""
        if isinstance(fname, (str, os.PathLike)):
            self.save(fname, dpi)
        else:
            fname.write(self._draw(format, dpi))

    # These aliases match Plotly's API.
    write_html = write_image = save

    def to_html(self) -> str:
        return self._draw("html").decode()

    def show(self) -> None:
        """Shows the plot in a notebook or a browser. With no display, prints the file's path."""
        ipython = sys.modules.get("IPython")
        if ipython and ipython.get_ipython():
            ipython.display.display(self)
            return
        directory = tempfile.mkdtemp(prefix="memprof-")
        path = self.save(Path(directory, self.kind))
        has_display = any(map(os.environ.get, ["DISPLAY", "WAYLAND_DISPLAY", "BROWSER"]))
        if not (has_display and webbrowser.open(path.as_uri())):
            print(f"The plot is in {path}", file=sys.stderr)

    def _repr_html_(self) -> str | None:
        if not self.interactive:
            return None
        page, style = html.escape(self.to_html()), "width:100%;height:720px;border:0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'

    def _repr_png_(self) -> bytes | None:
        return None if self.interactive else self._draw("png")

    def _draw(self, extension: str, dpi: float | None = None) -> bytes:
        with tempfile.TemporaryDirectory(prefix="memprof-") as directory:
            return self.save(Path(directory, f"plot.{extension}"), dpi).read_bytes()
