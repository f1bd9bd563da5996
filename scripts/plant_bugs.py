"""Plant bugs in a copy of the source, one at a time, and see the tests fail: python scripts/plant_bugs.py [NAME...]

It prints the first test that catches each, and exits with status 1 if any goes unnoticed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

REPO = Path(__file__).resolve().parents[1]


class Bug(NamedTuple):
    """In `file`, `right` becomes `wrong`. Each NAME in `tests` is a test_NAME.py that should notice."""

    file: str
    right: str
    wrong: str
    tests: str

    def test_files(self) -> list[str]:
        """Relative to the repository. Each is in some folder of tests/test_megalm."""
        found = (REPO.glob(f"tests/test_megalm/**/test_{name}.py") for name in self.tests.split())
        return [str(path.relative_to(REPO)) for paths in found for path in paths]


BUGS = {
    "bias added on each rank": Bug(
        "mpu/layers.py",
        "y + self.bias.to(y.dtype)",
        "y + self.bias.to(y.dtype) * get_model_parallel_world_size()",
        "layouts",
    ),
    "copies counted in the norm": Bug("mpu/gradients.py", ".sum() / copies", ".sum()", "layouts"),
    "dropout by local head": Bug(
        "megalm/nn/attention.py",
        "first_head = self.first_head + ctx.sharding.head_rank",
        "first_head = ctx.sharding.head_rank",
        "layouts",
    ),
    "norms unsummed under sequence parallelism": Bug(
        "megalm/models/layout.py",
        "stack.embedding.norm.parameters(), stack.final_norm.parameters()",
        "stack.embedding.norm.parameters()",
        "axes",
    ),
    "tied table unsummed in a pipeline": Bug(
        "megalm/parallel/state.py",
        "None if reduced else replicas, stages)",
        "None if reduced else replicas)",
        "axes",
    ),
    "FSDP averages": Bug("megalm/parallel/fsdp.py", "divide_factor(1.0)", "divide_factor(2.0)", "backends"),
    "smoothing over padding": Bug(
        "mpu/cross_entropy.py",
        "self.label_smoothing / self.vocab_size",
        "self.label_smoothing / (self.width * get_model_parallel_world_size())",
        "layouts",
    ),
    "ignored labels train the table": Bug(
        "mpu/fused_loss.py", "torch.mul(hidden, token_factors,", "torch.mul(hidden, factor,", "layouts"
    ),
    "filler rows are scored": Bug(
        "megalm/tasks/causal_lm.py",
        'rows["labels"][[index is None for index in wanted]] = IGNORE_INDEX',
        "pass",
        "layouts step",
    ),
    "schedule moves on a skipped step": Bug(
        "megalm/parallel/base.py", "if applied:", "if True:", "step precision"
    ),
    "loss scale lost on resume": Bug(
        "megalm/parallel/base.py", 'self._scaler.load_state_dict(values["loss_scaler"])', "pass", "precision"
    ),
    "second moments lost on resume": Bug(
        "megalm/training/run/state.py",
        '"optimizer", moments, world.tick',
        '"optimizer", [own for own in moments if "_sq" not in own.box.name], world.tick',
        "resume",
    ),
    "data restarts after a second resume": Bug(
        "megalm/corpora/position.py", '"origin": self._origin,', '"origin": 0,', "resume"
    ),
    "memory lost on resume": Bug(
        "megalm/tasks/causal_lm.py", 'state.get("memory", 0) if goes_on else 0', "0", "transformer_xl"
    ),
}


def first_to_catch(bug: Bug) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "megalm")
        shutil.copytree(REPO, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs"))
        (copy / bug.file).write_text((REPO / bug.file).read_text().replace(bug.right, bug.wrong))
        done = subprocess.run(
            [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", "-rf", *bug.test_files()],
            cwd=copy,
            env=os.environ | {"PYTHONPATH": str(copy)},
            capture_output=True,
            text=True,
        )
    return next(iter(re.findall(r"(?m)^FAILED (\S+)", done.stdout)), None)


def main(names: list[str]) -> int:
    if unknown := set(names) - set(BUGS):
        sys.exit(f"There is no bug {unknown.pop()!r}. There are: {'; '.join(BUGS)}.")
    catchers = {}
    for name in names or BUGS:
        catchers[name] = first_to_catch(BUGS[name])
        print(f"{name}: {catchers[name] or 'NOT CAUGHT'}", flush=True)
    return int(None in catchers.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
