"""The planner's memory and traffic over those of a real step on CPU ranks, for the layouts of its test.

Run it from the repository's root, as `python -m benchmarks.plan_accuracy`. `--scale` multiplies the width and length.
"""

import argparse
import tempfile

from megalm.runtime.world import stay_on_loopback
from tests.ranks import stop_workers
from tests.runs import merged, tiny
from tests.test_megalm.training.test_plan import BASE, MEASURED, planned_and_measured


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1)
    scale = parser.parse_args().scale
    stay_on_loopback()
    sizes = {
        "model": {"hidden": BASE["model"]["hidden"] * scale},
        "data": {"seq_len": BASE["data"]["seq_len"] * scale},
    }
    print(
        "| Layout | Ranks | Peak MiB | Planned over measured | Bytes sent | Planned |\n|---|---|---|---|---|---|"
    )
    for name, (ranks, model, keys) in MEASURED.items():
        with tempfile.TemporaryDirectory() as folder:
            found, peak, sent = planned_and_measured(tiny(folder, **merged(BASE, model, keys, sizes)), ranks)
        memory = f"{peak / 2**20:.1f} | {sum(found.memory) / peak:.2f}"
        print(f"| {name} | {ranks} | {memory} | {sent:,.0f} | {sum(found.traffic):,.0f} |", flush=True)
    stop_workers()


if __name__ == "__main__":
    main()
