"""langfun's `lf.eval.v2`: a checkpointer plugin, and an importer for its own checkpoints."""

from collections.abc import Mapping
from math import isfinite
from typing import Any

from evalckpt.extras import require
from evalckpt.records.schema import ScoreValue


def langfun_plugin() -> Any:
    """A checkpointer for `experiment.run(..., plugins=[evalckpt.langfun_plugin()])`.

    Each evaluation's results become a run, in the folder `evalckpt` of its output folder.
    """
    require("langfun.core.eval.v2", "The langfun plugin", "--pre langfun")
    from evalckpt.integrations.langfun.plugin import EvalckptCheckpointer

    return EvalckptCheckpointer()


def scores_in(metric_metadata: Any) -> dict[str, ScoreValue]:
    """What langfun's metrics noted about an example, as `<metric>.<name>`."""
    return {
        f"{metric}.{name}": value
        for metric, notes in (
            metric_metadata if isinstance(metric_metadata, Mapping) else {}
        ).items()
        for name, value in (notes if isinstance(notes, Mapping) else {}).items()
        if isinstance(value, int | float) and abs(value) < 1 << 63 and isfinite(value)
    }
