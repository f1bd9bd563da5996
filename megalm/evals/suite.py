"""What a source of tasks gives the evaluator: requests for the model, and scores from their answers."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

FEWSHOT_SEED = 1234  # lm-evaluation-harness's default.


class Request(NamedTuple):
    """One question to the model, as JSON data. `kind` and `args` are those of lm-evaluation-harness.

    kind: "loglikelihood" of (context, continuation), "loglikelihood_rolling" of (text,), or "generate_until" of
        (prompt, settings).
    """

    task: str
    kind: str
    args: Sequence[Any]


class Suite(Protocol):
    """Loaded tasks. Only rank 0 holds them. Metrics are named evals/TASK/METRIC."""

    requests: list[Request]

    lower_is_better: dict[str, bool | None]
    """Every metric that `scores` gives, with its direction if the task states one."""

    def scores(self, answers: Sequence[Any]) -> dict[str, float]:
        """Compute the metrics from the model's answer to each of the `requests`."""
