"""A checkpointer plugin that saves the results of langfun's `lf.eval.v2` as evalckpt runs.

langfun is imported only when the plugin is asked for.
"""

from typing import Any

from evalckpt.extras import require


def langfun_plugin() -> Any:
    """A checkpointer for `experiment.run(..., plugins=[evalckpt.langfun_plugin()])`.

    Each evaluation's results become a run, in the subfolder `evalckpt` of its output folder.
    """
    require("langfun.core.eval.v2", "The langfun plugin", "--pre langfun")
    from evalckpt.langfun.plugin import EvalckptCheckpointer

    return EvalckptCheckpointer()
