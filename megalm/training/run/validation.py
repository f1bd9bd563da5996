"""What a run validates on: that it has targets, and whether its metrics compare with those of a checkpoint."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from data_utils.sampling import IGNORE_INDEX, Windows
from megalm.config import EVALS_PREFIX, Config
from megalm.corpora import Corpora, WindowCorpora
from megalm.runtime.errors import UserError
from megalm.training.run.origin import Origin

_SAMPLES_AT_ONCE = 64

# Besides the text itself, these change what a validation metric measures.
_DATA_KEYS = {
    *("mask_eod_loss", "reset_positions", "reset_attention", "max_words", "max_source_words"),
    *("max_target_words", "windows", "window_delimiter"),
}
_SOURCE_KEYS = {"valid", "valid_mono", "valid_parallel", "split", "split_by"}


@dataclass(frozen=True)
class Validation:
    """`content` is a hash of the validation data and its settings.

    Checkpoints of one `series` are compared when the best is chosen. `changed` says that this job begins a new one.
    """

    content: str
    series: str
    changed: bool = False

    def state_dict(self) -> dict[str, str]:
        return {"content": self.content, "series": self.series}


def identify_validation(config: Config, corpora: Corpora, origin: Origin | None) -> Validation:
    fingerprints = sorted(source.fingerprint for source in corpora.valid.values())
    facts = [fingerprints, _settings(config), *_ranking_task(config)]
    content = hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
    if origin is None or origin.checkpoint is None or origin.config is None:
        return Validation(content, content)
    if stored := origin.checkpoint.manifest.state.get("validation"):
        unchanged, series = stored["content"] == content, stored["series"]
    else:  # Release 0.1.0 stored no hash, so only the config can tell.
        now, then = ([_settings(c), c.data.model_dump(include=_SOURCE_KEYS)] for c in (config, origin.config))
        unchanged, series = now == then, ""
    return Validation(content, series if unchanged else content, changed=not unchanged)


def _ranking_task(config: Config) -> list[Any]:
    """What decides the scores of the downstream task that ranks checkpoints, if one does."""
    evals, metric = config.evals, config.checkpoint.best_by or ""
    if not metric.startswith(EVALS_PREFIX):
        return []
    path = evals.files.get(metric.split("/")[1])
    return [evals.num_fewshot, evals.limit, path and hashlib.sha256(path.read_bytes()).hexdigest()]


def _settings(config: Config) -> list[Any]:
    data = config.data
    return [
        data.model_dump(mode="json", include=_DATA_KEYS),
        data.eval_seq_len or data.seq_len,
        config.samples,
        config.train.eval_samples,
        # Keys at their defaults are left out, so that a key which a later release adds does not change the hash.
        config.noise.model_dump(mode="json", exclude_defaults=True),
        config.translate.model_dump(mode="json", exclude_defaults=True, exclude={"batch", "metrics"}),
    ]


def check_held_out_targets(config: Config, corpora: Corpora) -> None:
    """Refuse a validation or test source whose loss would be 0/0. Every encoder-decoder example has a target."""
    if not isinstance(corpora, WindowCorpora):
        return
    validated = corpora.valid if config.train.eval_every and config.data.trains else {}
    for kind, sources, limit in (
        ("validation", validated, config.train.eval_samples),
        ("test", corpora.test, None),
    ):
        for name, samples in sources.items():
            count = min(len(samples), limit or len(samples))
            if not _has_targets(samples, count):
                more_samples = "train.eval_samples or " if count < len(samples) else ""
                raise UserError(
                    f"The {count:,} {kind} sample(s) of {name} have no target tokens, so they have no loss. Prompts "
                    f"are not targets, and may fill a whole sample. Raise {more_samples}data.eval_seq_len, "
                    "or give other data."
                )


def _has_targets(samples: Windows, count: int) -> bool:
    for first in range(0, count, _SAMPLES_AT_ONCE):
        rows = samples.read(range(first, min(count, first + _SAMPLES_AT_ONCE)))
        if (rows["labels"] != IGNORE_INDEX).any():
            return True
    return False
