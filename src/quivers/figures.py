"""Drawing a Matplotlib figure, and saving it."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from quivers.atomic import replacing
from quivers.errors import QuiversError

_DPI = 120


def render(draw: Callable[[], Any], path: str | os.PathLike[str] | None) -> Any:
    """The figure that `draw` returns, saved to `path` if one is given."""
    try:
        import matplotlib
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        raise QuiversError("Plots need Matplotlib.", hint="Install it: pip install matplotlib") from None
    kind = Path(path or "").suffix[1:].lower() or "png"
    # PGF would pass the user's labels to TeX.
    if kind not in FigureCanvasBase.get_supported_filetypes() or kind == "pgf":
        raise QuiversError(f"Cannot write {path}: `.{kind}` is not a kind of picture.", hint="Use .png, .pdf or .svg.")
    # Dollar signs in the user's labels are not mathematics.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        figure = draw()
        if path is not None:
            with replacing(path) as draft:
                figure.savefig(draft, format=kind, dpi=_DPI)
    figure._repr_png_ = partial(_png, figure)  # A notebook shows figures by itself only once pyplot is in use.
    return figure


def _png(figure: Any) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=_DPI)
    return buffer.getvalue()
