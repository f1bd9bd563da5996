"""What one more layer keeps for the backward pass on each CPU rank, against Korthikanti et al. (2022).

It is the difference between the tensors that models of 3 layers and of 1 hold after a forward pass. The paper
counts, for half precision and with dropout, sbh (10 + 24/t + 5as/ht) bytes, and sbh/t (34 + 5as/h) with sequence
parallelism. In fp32, where masks still take a byte, that is 18 + 48/t + 9as/ht. Run it from the repository's root,
as `python -m benchmarks.activation_memory`.
"""

import torch

from megalm.runtime.memory import TensorMemory
from megalm.runtime.world import World, stay_on_loopback
from megalm.training.run import build_model, process_groups
from tests.ranks import on_ranks, stop_workers
from tests.runs import tiny

LENGTH, BATCH, HIDDEN, HEADS = 256, 2, 256, 8
LAYOUTS = [
    ({}, False),
    ({"tensor": 4}, False),
    ({"tensor": 2, "sequence": True}, False),
    ({"tensor": 4, "sequence": True}, False),
    ({"context": 2}, False),
    ({"context": 4}, False),
    ({"tensor": 2, "sequence": True, "context": 4}, False),
    ({"tensor": 4, "sequence": True}, "selective"),
    ({"tensor": 4, "sequence": True}, True),
]


def config_of(layers, parallel, recompute):
    model = {"layers": layers, "hidden": HIDDEN, "heads": HEADS, "max_positions": LENGTH}
    return tiny(
        "unused", model=model, data={"seq_len": LENGTH}, train={"recompute": recompute}, parallel=parallel
    )


def kept_by_a_layer(parallel, recompute):
    tokens, held = torch.zeros(BATCH, LENGTH, dtype=torch.int64), []
    with process_groups(config_of(1, parallel, recompute), World()):
        for layers in (1, 1, 3):  # The first pass also fills caches.
            model = build_model(config_of(layers, parallel, recompute), tokens.device).to_empty(device="cpu")
            with TensorMemory() as memory:
                loss = model(tokens, labels=tokens, keys=tokens[:, 0])
            held.append(memory.held)
            loss.backward()
    return (held[2] - held[1]) / 2


def theory(parallel, recompute):
    """megalm's selective recomputation also leaves out the activation's result, which is 16 of the 48."""
    tensor, context = parallel.get("tensor", 1), parallel.get("context", 1)
    outside, inside = (
        (4, 0) if recompute is True else (18, 32 if recompute else 48 + 9 * HEADS * LENGTH / HIDDEN)
    )
    return (
        LENGTH
        * BATCH
        * HIDDEN
        / context
        * (outside / (tensor if parallel.get("sequence") else 1) + inside / tensor)
    )


def main():
    stay_on_loopback()
    print("| Layout | Recomputation | KiB | Of one process | Theory |\n|---|---|---|---|---|")
    for parallel, recompute in LAYOUTS:
        ranks = parallel.get("tensor", 1) * parallel.get("context", 1)
        kept = max(on_ranks(ranks, kept_by_a_layer, parallel, recompute))
        if not parallel:
            alone = kept
        keys = " ".join(f"{key}={str(value).lower()}" for key, value in parallel.items()) or "one process"
        how = {True: "full", False: ""}.get(recompute, recompute)
        expected = theory(parallel, recompute) / theory({}, False)
        print(f"| {keys} | {how} | {kept / 1024:,.0f} | {kept / alone:.3f} | {expected:.3f} |")
    stop_workers()


if __name__ == "__main__":
    main()
