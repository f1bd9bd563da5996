"""What speed.py measures. Each work gives some rows of its table."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import loops
import moe_layer
import torch
from measuring import TEXT, in_fresh_process
from racing import Record, Runner, race

from megalm.config import Config, ModelConfig, config_from_dict, dump_config, load_config
from megalm.models import Decoder
from megalm.training import read_metrics

# Layers, heads, width, context, batch.
SHAPES = {
    "S": (4, 4, 256, 256, 8),
    "M": (12, 12, 768, 512, 2),
    "100M": (9, 12, 768, 64, 1),
    "family": (6, 4, 256, 1024, 2),
}
_FAMILIES = ("llama", "qwen2", "qwen3", "mistral", "gemma3_text", "olmo2", "olmo3", "smollm3", "gpt_neox")
_EXPERTS = {"experts": 16, "top_k": 4, "expert_hidden": 192}
_SPARSE_AND_HYBRID: dict[str, dict[str, Any]] = {
    "mixtral": {"expert_hidden": 384},
    "qwen3_moe": _EXPERTS,
    "deepseek_v3": {**_EXPERTS, "kv_lora_rank": 64, "q_lora_rank": 128, "head_size": 96},
    "gpt_oss": _EXPERTS,
    "qwen3_next": _EXPERTS,
    "qwen3_5_text": {},
}
_MOE_LAYERS = [(4096, 512, 256), (2048, 1024, 512)]  # Tokens, hidden size, and each expert's inner size.
_ENDLESS = {"steps": 10**6, "eval_every": 0, "save_every": 0}
_CONFIGS = Path(__file__).parents[1] / "configs"
_MEGALM = [sys.executable, "-m", "megalm"]
_GOAL = 1.90


class Options(NamedTuple):
    data: Path | None
    turns: int
    shape: tuple[int, ...] | None = None  # In place of any other, to try a work out.


class Row(NamedTuple):
    """One row of the table. `results` has one value for each turn or seed."""

    work: str
    ours: str
    theirs: str
    results: list[float]

    @property
    def result(self) -> float:
        return statistics.median(self.results)


def gpt2_config(shape: tuple[int, ...], dropout: float = 0.0, **train: Any) -> Config:
    """With GPT-2's vocabulary. Which tokens occur changes no cost, so bytes do, and need no download."""
    layers, heads, hidden, seq_len, batch = shape
    sizes = {
        "layers": layers,
        "heads": heads,
        "hidden": hidden,
        "vocab_size": 50257,
        "max_positions": seq_len,
    }
    return config_from_dict(
        {
            "run": {"dir": "run"},
            "model": {**sizes, "dropout": dropout},
            "data": {"train": TEXT, "tokenizer": "byte", "seq_len": seq_len},
            "train": {**_ENDLESS, "global_batch": batch, **train},
            "optim": {"schedule": "constant"},
        }
    )


def _flops_per_token(config: Config) -> int:
    with torch.device("meta"):
        return Decoder(config.model).flops_per_token(config.data.seq_len)


def _rates(work: str, ours: Record, theirs: Record) -> Row:
    return Row(work, f"{ours.rate:,.0f} tokens/s", f"{theirs.rate:,.0f}", ours.over(theirs))


def _memory(work: str, ours: Record, theirs: Record) -> Row:
    sizes = f"{ours.peak_mib:,.0f} MiB", f"{theirs.peak_mib:,.0f}"
    return Row(work, *sizes, [ours.peak_mib / theirs.peak_mib])


def _named(shape: str, dropout: float) -> str:
    return f"{shape}, dropout {dropout}" if dropout else shape


def small(dropout: float, options: Options) -> Iterator[Row]:
    config, name = gpt2_config(options.shape or SHAPES["S"], dropout), _named("S", dropout)
    runners = {
        "megalm": Runner(loops.megalm, [config]),
        "transformers": Runner(loops.transformers_gpt2, [config]),
        "transformers, compiled": Runner(loops.transformers_gpt2, [config, True]),
    }
    ours, eager, compiled = race(runners, options.turns, steps=1).values()
    yield _rates(f"{name}, against transformers", ours, eager)
    yield _rates(f"{name}, against it compiled", ours, compiled)
    yield _memory(f"{name}, peak memory against transformers", ours, eager)


def medium(dropout: float, options: Options) -> Iterator[Row]:
    config, name = gpt2_config(options.shape or SHAPES["M"], dropout), _named("M", dropout)
    per_token = _flops_per_token(config)
    libraries = ["default", *["oneDNN"] * torch.backends.mkldnn.is_available()]
    flops = per_token * config.global_batch * config.data.seq_len / 3
    runners = {
        "transformers": Runner(loops.transformers_gpt2, [config]),
        "megalm": Runner(loops.megalm, [config]),
        **{library: Runner(loops.products, [library, flops]) for library in reversed(libraries)},
    }
    records = race(runners, options.turns, steps=1)
    ours, peak = records["megalm"], max((records[library] for library in libraries), key=lambda own: own.rate)
    yield _rates(f"{name}, against transformers", ours, records["transformers"])
    each = ", ".join(f"{records[library].rate / 1e9:.0f} ({library})" for library in libraries)
    shares = [share * per_token for share in ours.over(peak)]
    yield Row(f"{name}, against the matmul peak", f"{ours.rate * per_token / 1e9:.0f} GFLOP/s", each, shares)


def has_bf16() -> bool:
    """Whether the processor has bf16 matmuls. Emulated ones are far slower than fp32."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def in_bf16(shape: str, options: Options) -> Iterator[Row]:
    if not has_bf16():
        print(f"{shape} in bf16 is skipped, because this processor has no bf16.", file=sys.stderr)
        return
    config = gpt2_config(options.shape or SHAPES[shape], precision="bf16")
    runners = {
        "megalm": Runner(loops.megalm, [config]),
        "transformers, compiled": Runner(loops.transformers_gpt2, [config, True]),
    }
    records = race(runners, options.turns, steps=1)
    yield _rates(f"{shape} in bf16, against transformers compiled under autocast", *records.values())


def families(names: Mapping[str, dict[str, Any]], options: Options) -> Iterator[Row]:
    """Each family with its own parts, beside the faster of eager and compiled transformers."""
    for arch, keys in names.items():
        base = gpt2_config(options.shape or SHAPES["family"])
        sizes = base.model.model_dump(include={"layers", "heads", "hidden", "max_positions"})
        window = base.data.seq_len // 4 if ModelConfig(arch=arch).sliding_window else None
        model = ModelConfig(arch=arch, vocab_size=32000, sliding_window=window, **sizes | keys)
        config = base.model_copy(update={"model": model})
        runners = {
            "megalm": Runner(loops.megalm, [config]),
            "transformers": Runner(loops.transformers_family, [config, False]),
        }
        # The compiler unrolls the loops of transformers' linear attention, and takes over five minutes for them.
        if not model.linear_attention:
            runners["transformers, compiled"] = Runner(loops.transformers_family, [config, True])
        records = race(runners, options.turns, steps=1)
        ours = records.pop("megalm")
        peer = max(records, key=lambda name: records[name].rate)
        yield _rates(f"{arch}, against {peer}", ours, records[peer])


def one_moe_layer(options: Options) -> Iterator[Row]:
    """Beside the faster of transformers' two ways to run experts, and beside a dense MLP of equal active FLOPs."""
    for sizes in _MOE_LAYERS:
        runners = {
            "megalm": Runner(moe_layer.megalm, [*sizes, False]),
            "dense": Runner(moe_layer.megalm, [*sizes, True]),
            **{name: Runner(moe_layer.transformers, [*sizes, name]) for name in ("grouped_mm", "eager")},
        }
        records = race(runners, options.turns, steps=1)
        ours, dense = records.pop("megalm"), records.pop("dense")
        peer, name = (
            max(records, key=lambda name: records[name].rate),
            "MoE layer of {1} x {2}".format(*sizes),
        )
        yield _rates(f"{name}, against transformers' {peer}", ours, records[peer])
        yield _rates(f"{name}, time against a dense layer", ours, dense)._replace(results=dense.over(ours))


def against_megatron(options: Options) -> Iterator[Row]:
    config = gpt2_config(options.shape or SHAPES["S"])
    runners = {
        "megalm": Runner(loops.megalm, [config.replace("parallel", tensor=2)], ranks=2, threads=1),
        "megatron-core": Runner(loops.megatron_core, [config], ranks=2, threads=1),
    }
    yield _rates("S at tensor 2, against megatron-core", *race(runners, options.turns, steps=1).values())


def scaling(options: Options) -> Iterator[Row]:
    config = gpt2_config(options.shape or SHAPES["M"])
    runners = {
        "tensor 2": Runner(loops.megalm, [config.replace("parallel", tensor=2)], ranks=2, threads=1),
        "one": Runner(loops.megalm, [config], threads=1),
        "data 2": Runner(loops.megalm, [config], ranks=2, threads=1),
    }
    records = race(runners, options.turns, steps=1)
    twice = Record([2 * rate for rate in records.pop("one").rates])
    for name, record in records.items():
        yield _rates(f"M at {name}, against twice one thread", record, twice)


def rank_memory(options: Options) -> Iterator[Row]:
    """The peak over start-up and three steps. Every process has the same micro-batch."""
    *sizes, batch = options.shape or SHAPES["100M"]

    def peak(ranks: int, shard_optimizer: bool) -> Record:
        config = gpt2_config((*sizes, batch * ranks)).replace("parallel", shard_optimizer=shard_optimizer)
        return race({"megalm": Runner(loops.megalm, [config], ranks, threads=1)}, turns=1, steps=1)["megalm"]

    alone, work = peak(1, False), "100M, peak memory of one of four data ranks against one process"
    yield _memory(work, peak(4, True), alone)
    yield _memory(f"{work}, with `parallel.shard_optimizer=false`", peak(4, False), alone)


def _data_file(options: Options, name: str) -> Path:
    if options.data is None or not (options.data / name).exists():
        sys.exit(f"This work needs {name}. Give the folder that holds it as --data.")
    return (options.data / name).resolve()


def _run(*command: Any, folder: str) -> str:
    return subprocess.check_output(list(map(str, command)), cwd=folder, text=True)


def _lay_out_multi30k(options: Options, folder: str, vocab_size: int) -> None:
    for own, theirs in {"train": "train", "val": "val", "test": "test_2016_flickr"}.items():
        for lang in ("en", "de"):
            Path(folder, f"{own}.{lang}").symlink_to(
                _data_file(options, f"multi30k/tok/{theirs}.lc.norm.tok.{lang}")
            )
    sizes = ["--langs", "en,de", "--vocab-size", vocab_size]
    _run(*_MEGALM, "tokenizer", "train.en", "train.de", *sizes, "--output", "tokenizer", folder=folder)


def mbart(options: Options) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        _lay_out_multi30k(options, folder, 8000)
        sizes = {"layers": 4, "hidden": 128, "heads": 4, "ffn_hidden": 256, "max_positions": 128}
        rates = {"dropout": 0.15, "attention_dropout": 0, "activation_dropout": 0}
        pairs = {"from": "en", "to": "de", "source": f"{folder}/train.en", "target": f"{folder}/train.de"}
        config = config_from_dict(
            {
                "run": {"dir": "run"},
                "model": {"arch": "mbart", "scale_embedding": True, **sizes, **rates},
                "data": {
                    "parallel": [pairs],
                    "tokenizer": f"{folder}/tokenizer",
                    "seq_len": 128,
                    "order": "sorted",
                },
                "train": {**_ENDLESS, "global_tokens": 2048, "label_smoothing": 0.1},
                "optim": {"schedule": "constant"},
            }
        )
        runners = {
            "megalm": Runner(loops.megalm, [config]),
            "transformers": Runner(loops.transformers_mbart, [config]),
        }
        records = race(runners, 2 * options.turns, steps=4, warm_up=4)
    yield _rates("mBART's real target tokens, against transformers", *records.values())


def _train(name: str, folder: str, *overrides: str) -> tuple[float, dict[str, Any]]:
    """The seconds of all the steps of a shipped config, and its last row of metrics."""
    config = _CONFIGS / f"{name}.yaml"
    with tempfile.TemporaryDirectory() as run:
        _run(*_MEGALM, "train", config, f"run.dir={run}", *overrides, folder=folder)
        rows = list(read_metrics(Path(run, "metrics.jsonl")))
    return _seconds_of_steps(rows), rows[-1]


def _seconds_of_steps(rows: list[dict[str, Any]]) -> float:
    timed = [row for row in rows if "time_ms/step" in row]
    befores = [0, *(row["step"] for row in timed)]
    return (
        sum(row["time_ms/step"] * (row["step"] - before) for row, before in zip(timed, befores, strict=False))
        / 1000
    )


def shakespeare(options: Options) -> Iterator[Row]:
    """megalm runs before and after the peer, so that both meet about the same load."""
    text, found = _data_file(options, "tinyshakespeare/input.txt"), []
    for seed in (1, 2, 3):
        ours = partial(_train, "shakespeare_fast", str(text.parent), f"run.seed={seed}")
        (before, row), (theirs, their_loss) = (
            ours(),
            in_fresh_process(loops.nanogpt_recipe, str(text), seed, _GOAL),
        )
        found.append(((before + ours()[0]) / 2, theirs, row["valid_loss"], their_loss))
    ours, theirs, losses, their_losses = zip(*found, strict=True)
    seconds = f"{statistics.median(ours):.1f} s", f"{statistics.median(theirs):.1f}"
    ratios = [their / own for own, their in zip(ours, theirs, strict=True)]
    yield Row(f"Tiny Shakespeare to a loss of {_GOAL:.2f}, against nanoGPT's recipe", *seconds, ratios)
    shown = (", ".join(f"{loss:.3f}" for loss in own) for own in (losses, their_losses))
    yield Row("Tiny Shakespeare, the highest loss of the three seeds", *shown, [max(losses)])


def bleu(options: Options) -> Iterator[Row]:
    config = _CONFIGS / "multi30k_fast.yaml"
    with tempfile.TemporaryDirectory() as folder:
        _lay_out_multi30k(options, folder, 8000)
        began = time.perf_counter()
        _run(*_MEGALM, "train", config, folder=folder)
        minutes = (time.perf_counter() - began) / 60
        files = [
            "--input",
            "test.en",
            "--reference",
            "test.de",
            "--output",
            "found.de",
            "--bleu-tokenizer",
            "none",
        ]
        scores = json.loads(_run(*_MEGALM, "translate", load_config(config).run.dir, *files, folder=folder))
    yield Row("Multi30k, BLEU on test2016", "", "41.02 (published)", [scores["bleu"]])
    yield Row("Multi30k, minutes of that whole training command", "", "", [minutes])


def start_up(options: Options) -> Iterator[Row]:
    def seconds(*command: Any) -> float:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "tiny.yaml").write_text(dump_config(tiny))
            began = time.perf_counter()
            _run(*command, folder=folder)
            return time.perf_counter() - began

    tiny = gpt2_config((2, 2, 32, 16, 4), steps=1).replace("model", vocab_size=None)
    bare = "import torch; w = torch.ones(9, requires_grad=True); w.sum().backward(); torch.optim.AdamW([w]).step()"
    commands = [*_MEGALM, "train", "tiny.yaml"], [sys.executable, "-c", bare], [*_MEGALM, "--help"]
    ours, theirs, helps = zip(
        *([seconds(*own) for own in commands] for _ in range(options.turns)), strict=True
    )
    shown = f"{statistics.median(ours):.1f} s", f"{statistics.median(theirs):.1f}"
    ratios = [own / their for own, their in zip(ours, theirs, strict=True)]
    yield Row("A job of one step, against importing torch and one update", *shown, ratios)
    yield Row("`megalm --help`, in seconds", "", "", list(helps))


READ_DATA = {"mbart", "shakespeare", "bleu"}
Work = Callable[[Options], Iterator[Row]]
WORKS: dict[str, Work] = {
    "S": partial(small, 0.0),
    "M": partial(medium, 0.0),
    "S-dropout": partial(small, 0.1),
    "M-dropout": partial(medium, 0.1),
    "S-bf16": partial(in_bf16, "S"),
    "M-bf16": partial(in_bf16, "M"),
    "families": partial(families, {arch: {} for arch in _FAMILIES}),
    "sparse-families": partial(families, _SPARSE_AND_HYBRID),
    "moe-layer": one_moe_layer,
    "megatron": against_megatron,
    "scaling": scaling,
    "rank-memory": rank_memory,
    "mbart": mbart,
    "shakespeare": shakespeare,
    "bleu": bleu,
    "start-up": start_up,
}
