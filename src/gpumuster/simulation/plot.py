"""The curves of a replay, as an image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpumuster.model.errors import InputError

_FORMATS = (".png", ".svg", ".pdf")
# The policies differ only once the cluster is nearly full.
_CLOSE_UP_FROM = 70


def check_plot(path: str) -> None:
    """Raise now what would otherwise be found only after the replay."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"the name must end in one of {', '.join(_FORMATS)}", "--plot")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise InputError("needs matplotlib: pip install 'gpumuster[plot]'", "--plot") from None


def draw(results: Sequence[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), dpi=150, layout="constrained")
    whole, close_up = figure.subplots(1, 2)
    start = _CLOSE_UP_FROM if len(results[0]["curve"]) > _CLOSE_UP_FROM + 10 else 0
    for result in results:
        curve = result["curve"]
        whole.plot(curve, label=result["policy"])
        close_up.plot(range(start, len(curve)), [100 - allocated for allocated in curve[start:]])
    whole.set(ylabel="GPU allocated (%)", ylim=(0, 100))
    close_up.set(ylabel="GPU not allocated (%)", ylim=(0, None))
    whole.legend(frameon=False)
    for axes in (whole, close_up):
        axes.set_xlabel("GPU asked for (% of the cluster)")
        axes.grid(alpha=0.3)
    figure.savefig(path)
