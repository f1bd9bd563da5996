"""Pin what a release stored and documented: python scripts/pin_release.py REVISION

The revision is exported to a temporary folder, and its code writes tests/released/VERSION. That holds tiny runs
that were stopped early, a corpus, model folders, the programs of the docs, the public names, and the numbers
that the release computed from them. tests/test_released.py computes the numbers again with today's code, through
the functions below, which therefore use only the public API.
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import yaml

import data_utils
import megalm

REPO = Path(__file__).resolve().parents[1]
STOP_STEP = 4
FOLLOWING_STEPS = 20
METRICS = ("loss", "grad_norm", "lr", "tokens", "loss_scale", "valid_loss")

Sections = dict[str, dict[str, Any]]

# Dropout is on, and the gradient is clipped.
DECODER: Sections = {
    "model": {"layers": 2, "hidden": 16, "heads": 2, "ffn_hidden": 32, "dropout": 0.1},
    "data": {"train": "text/notes.txt", "split": [19, 1], "tokenizer": "char", "seq_len": 16},
    "train": {"steps": STOP_STEP + FOLLOWING_STEPS, "global_batch": 4, "clip_grad": 0.5, "peak_tflops": 1},
    "optim": {"lr": 3e-3, "warmup_steps": 2},
}
ON_CORPUS: Sections = {"data": {"train": "corpus/notes", "tokenizer": None}}
ENCODER_DECODER: Sections = {
    "model": {"layers": 1, "max_positions": 48},
    "data": {
        "train": [],
        "mono": {"en": "text/pairs.en"},
        "parallel": [{"from": "en", "to": "de", "source": "text/pairs.en", "target": "text/pairs.de"}],
        "seq_len": 40,
    },
    "train": {"label_smoothing": 0.1},
    "translate": {"metrics": False},
}
FROM_MODEL_FOLDER: Sections = {"model": {"init_from": "models/gpt2"}, "data": {"tokenizer": None}}

# Each run's sections, laid over DECODER in turn.
RUNS: dict[str, list[Sections]] = {
    "gpt2": [ON_CORPUS, {"model": {"max_positions": 48}, "train": {"eval_every": STOP_STEP}}],
    "llama": [
        {
            "model": {"arch": "llama", "kv_heads": 1},
            "data": {
                "train": [
                    {"path": "text/records.jsonl", "weight": 3},
                    {"path": "text/notes.txt", "weight": 1},
                ],
                "reset_attention": True,
                "reset_positions": True,
            },
        }
    ],
    "transformer_xl": [{"model": {"arch": "transformer_xl"}}],
    "t5_decoder": [{"model": {"arch": "t5_decoder"}, "data": {"tokenizer": "byte"}}],
    "mbart": [
        ENCODER_DECODER,
        {"model": {"arch": "mbart"}, "train": {"global_batch": None, "global_tokens": 120}},
    ],
    "bart": [ENCODER_DECODER, {"model": {"arch": "bart"}}],
    "experts": [{"model": {"experts": 4, "expert_hidden": 8}}],
    "lora_frozen": [
        FROM_MODEL_FOLDER,
        {"model": {"lora_rank": 2, "train_only": ["lora_adapter", "norm"]}},
        {"train": {"clip_grad": 0.05}},
    ],
    "adaptors_prompts_ia3": [
        {"model": {"adaptors": "deep", "adaptor_hidden": 4, "adaptor_residual": True}},
        {"model": {"prompts": 3, "prompt_hidden": 8, "ia3": True}},
    ],
    "gates_layer_drop": [{"model": {"head_gates": True, "ffn_gates": 4, "layer_drop": 0.2}}],
    "ewc_distillation": [
        ON_CORPUS,
        {"loss": {"ewc": 100, "ewc_batches": 2, "ewc_data": {"old": "text/pairs.en"}}},
        {"loss": {"parent": "models/gpt2", "distill": ["cross_entropy", "hidden", "attention"]}},
    ],
    "muon": [{"optim": {"name": "muon"}}],
    "tensor2_data2": [{"parallel": {"tensor": 2}}],
    "bf16": [{"train": {"precision": "bf16"}}],
    "fp16": [{"train": {"precision": "fp16"}, "fp16": {"initial_scale": 256, "window": 7}}],
}
RANKS = {"tensor2_data2": 4}
MODEL_FOLDERS = ("gpt2", "mbart")
LEXICON = {
    "subject": {
        "the cat": "die katze",
        "a dog": "ein hund",
        "the child": "das kind",
        "my aunt": "meine tante",
    },
    "verb": {"sees": "sieht", "finds": "findet", "paints": "malt", "buys": "kauft", "hides": "versteckt"},
    "object": {"bread": "brot", "a book": "ein buch", "water": "wasser", "the door": "die tür"},
}


def curves(run_dir: str | Path, after_step: int) -> dict[str, list[float]]:
    """The metrics that a run logged after a step, by name."""
    rows = [json.loads(line) for line in Path(run_dir, "metrics.jsonl").read_text().splitlines()]
    found = {key: [row[key] for row in rows if key in row and row["step"] > after_step] for key in METRICS}
    return {key: values for key, values in found.items() if values}


def resume(path: str) -> dict[str, list[float]]:
    """Finish a stored run without tensor parallelism, given its folder or its config.yaml."""
    config = megalm.load_config(path, ["parallel.tensor=1"])
    megalm.train(config, console=False)
    return curves(config.run.dir, STOP_STEP)


def fine_tune(model: str) -> dict[str, list[float]]:
    """Train from a model folder, by the config that is stored beside it."""
    config = megalm.load_config(f"models/{model}.yaml")
    megalm.train(config, console=False)
    return curves(config.run.dir, 0)


def tensor_digests(run_dir: str) -> dict[str, str]:
    """For each section of a run's checkpoint, a hash of all the tensors that its manifest lists."""
    (manifest,) = Path(run_dir).glob("checkpoints/step_*/manifest.json")
    digests = {}
    with megalm.open_checkpoint(run_dir) as checkpoint:
        for section, names in json.loads(manifest.read_text())["tensors"].items():
            digest = hashlib.sha256()
            for name in sorted(names):
                tensor = megalm.read_tensor(checkpoint, name, section)
                digest.update(f"{name} {list(tensor.shape)}".encode() + tensor.numpy().tobytes())
            digests[section] = digest.hexdigest()
    return digests


def read_corpus() -> dict[str, Any]:
    corpus = data_utils.IndexedCorpus("corpus/notes")
    tokenizer = data_utils.load_tokenizer("tokenizer")
    corpus.check_tokenizer(tokenizer)
    documents = [corpus[index].tolist() for index in range(len(corpus))]
    return {
        "documents": len(documents),
        "sha256": hashlib.sha256(json.dumps(documents).encode()).hexdigest(),
        "first_text": tokenizer.decode(documents[0]),
        "encoded": list(tokenizer.encode("my aunt paints a zebra")),
    }


def infer(model: str) -> dict[str, list[Any]]:
    """The greedy texts and the scores of a model folder."""
    loaded = megalm.load(f"models/{model}")
    if isinstance(loaded, megalm.Translator):
        pairs = [("a dog sees bread", "ein hund sieht brot"), ("the cat buys water", "das kind malt")]
        sources = [source for source, _ in pairs]
        texts = [text for beam in (1, 3) for text in loaded.translate(sources, "en", "de", beam=beam)]
        return {"texts": texts, "scores": [loss for loss, _ in loaded.score(pairs, "en", "de")]}
    texts = loaded.generate(["the cat", "my aunt hides"], greedy=True, max_new_tokens=12)
    scores = [score[0] for score in loaded.score([("a dog", " sees bread"), ("the child buys", " my")])]
    return {"texts": texts, "scores": [*scores, loaded.perplexity(["the cat finds a book.\n" * 12])["loss"]]}


def python_blocks(page: Path) -> list[str]:
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def api_names(page: str) -> dict[str, str]:
    """From the text of docs/api.md: each qualified name, and its parameters in brackets if it has any."""
    names, owner = {}, ""
    for package, block in re.findall(r"## (\S+)\n\n```text\n(.*?)```", page, re.DOTALL):
        for member, name, parameters in re.findall(r"(?m)^( +\.)?(\w+)(.*)$", block):
            owner = owner if member else f"{package}.{name}"
            names[f"{owner}.{name}" if member else owner] = parameters
    return names


def command_flags(page: str) -> dict[str, str]:
    """From the text of docs/api.md: the flags of each command, and of each verb of a command."""
    commands, owner = {}, ""
    for verb, name, flags in re.findall(r"(?m)^( *)- `([\w -]+)`:(.*)$", page.partition("## Commands")[2]):
        owner = owner if verb else name
        commands[f"{owner} {name}" if verb else owner] = flags.strip()
    return commands


def config_keys(page: str) -> dict[str, str]:
    """From the text of docs/config.md: each key under its section's title, and its description."""
    _, *parts = re.split(r"(?m)^## (.*)", page)
    return {
        f"{title}.{key}": description
        for title, table in zip(parts[::2], parts[1::2], strict=True)
        for key, description in re.findall(r"(?m)^\| `(\w+)` \|[^|]*\|(.*)\|$", table)
    }


def write_json(path: str, content: Any) -> None:
    Path(path).write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


def write_config(path: Path, run_dir: str, layers: Sequence[Sections]) -> None:
    sections: Sections = {"run": {"dir": run_dir}}
    for layer in (DECODER, *layers):
        for name, keys in layer.items():
            sections[name] = sections.get(name, {}) | keys
    path.write_text(yaml.safe_dump(sections))


def write_text() -> None:
    """Sentences of a toy grammar. They use only `random()`, whose sequence no version of Python changes."""
    draw = random.Random(0)
    sentences = [
        [list(words.items())[int(draw.random() * len(words))] for words in LEXICON.values()]
        for _ in range(300)
    ]
    english, german = ([" ".join(word[side] for word in words) for words in sentences] for side in (0, 1))
    files = {
        "notes.txt": [f"{line}." + "\n" * (number % 5 == 4) for number, line in enumerate(english)],
        "records.jsonl": [json.dumps({"prompt": "say ", "text": line}) for line in english[:80]],
        "pairs.en": english[:80],
        "pairs.de": german[:80],
    }
    Path("text").mkdir()
    for name, lines in files.items():
        Path("text", name).write_text("\n".join(lines) + "\n", encoding="utf-8")


def write_corpus() -> None:
    tokenizer, _ = data_utils.train_tokenizer({"en": Path("text/pairs.en").read_text().splitlines()}, 290)
    tokenizer.save("tokenizer")
    options = data_utils.ReadOptions(document="paragraph")
    data_utils.prepare(["text/notes.txt"], "corpus/notes", tokenizer, options, workers=1)


def write_model_folder(name: str, scratch: Path) -> None:
    """The model trains for longer, so that greedy decoding does not hang on rounding errors."""
    longer: Sections = {"train": {"steps": 200, "eval_every": 200}, "optim": {"lr": 1e-2}}
    write_config(scratch / "config.yaml", str(scratch / name), [*RUNS[name], longer])
    megalm.train(megalm.load_config(scratch / "config.yaml"), console=False)
    megalm.export_model(scratch / name, f"models/{name}", format="megalm")
    tuning: Sections = {
        "model": {"init_from": f"models/{name}"},
        "data": {"tokenizer": None},
        "train": {"steps": FOLLOWING_STEPS},
        "optim": {"lr": 1e-3},
    }
    write_config(Path(f"models/{name}.yaml"), f"tuned/{name}", [*RUNS[name], tuning])


def write_run(name: str, scratch: Path) -> None:
    config, stop = scratch / "config.yaml", f"train.stop_at={STOP_STEP}"
    write_config(config, f"stopped/{name}", RUNS[name])
    if name in RANKS:
        command = [sys.executable, "-m", "megalm", "train", str(config), stop, "--nproc", str(RANKS[name])]
        subprocess.run(command, check=True)
    else:
        megalm.train(megalm.load_config(config, [stop]), console=False)
    for events in Path(f"stopped/{name}/tensorboard").glob("events.*"):  # The name ends with the host's.
        events.rename(events.with_name("events.out.tfevents.0.localhost"))


def write_docs(source: Path) -> None:
    shutil.copytree(source / "examples", "programs/examples")
    for page in [source / "README.md", *source.glob("docs/*.md")]:
        for number, code in enumerate(python_blocks(page), 1):
            Path(f"programs/{page.stem}_{number}.py").write_text(code, encoding="utf-8")
    api, config = ((source / f"docs/{name}.md").read_text(encoding="utf-8") for name in ("api", "config"))
    choices = {
        key: " ".join(re.findall(r"`([^`]+)`", description.partition(" One of ")[2]))
        for key, description in config_keys(config).items()
    }
    write_json("names.json", {"api": api_names(api), "commands": command_flags(api), "config": choices})


def write_pins(source: Path, revision: str) -> None:
    """Runs in a process that imports megalm from `source`, in an empty folder beside it."""
    assert Path(megalm.__file__).is_relative_to(source), f"megalm was imported from {megalm.__file__}"
    target, scratch = REPO / "tests/released" / megalm.__version__, source.parent
    if target.exists():
        sys.exit(f"{target} exists. A release is pinned once; remove the folder to pin it again.")
    torch.set_num_threads(1)
    write_docs(source)
    write_text()
    write_corpus()
    for name in MODEL_FOLDERS:
        write_model_folder(name, scratch)
    for name in RUNS:
        write_run(name, scratch)
    with contextlib.chdir(shutil.copytree(".", scratch / "copy", symlinks=True)):
        expected = {
            "revision": revision,
            "corpus": read_corpus(),
            "tensors": {name: tensor_digests(f"stopped/{name}") for name in RUNS},
            "resumed": {name: resume(f"stopped/{name}") for name in RUNS},
            "inference": {name: infer(name) for name in MODEL_FOLDERS},
            "fine_tuned": {name: fine_tune(name) for name in MODEL_FOLDERS},
        }
    write_json("expected.json", expected)
    for path in filter(Path.is_file, Path().rglob("*")):
        assert os.fsencode(scratch) not in path.read_bytes(), f"{path} holds an absolute path"
    shutil.copytree(".", target, symlinks=True)
    print(target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("revision", help="The release's git commit or tag.")
    parser.add_argument("--exported-to", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.exported_to:
        write_pins(arguments.exported_to, arguments.revision)
        return
    git = ["git", "-C", str(REPO)]
    commit = subprocess.check_output(
        [*git, "rev-parse", f"{arguments.revision}^{{commit}}"], text=True
    ).strip()
    with tempfile.TemporaryDirectory() as folder:
        source, pins = Path(folder).resolve() / "source", Path(folder) / "pins"
        source.mkdir()
        pins.mkdir()
        archive = subprocess.check_output([*git, "archive", commit])
        subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
        variables = {"PYTHONPATH": str(source), "MEGALM_CACHE": f"{folder}/cache", "CUDA_VISIBLE_DEVICES": ""}
        command = [sys.executable, str(Path(__file__).resolve()), commit, "--exported-to", str(source)]
        sys.exit(subprocess.run(command, cwd=pins, env=os.environ | variables).returncode)


if __name__ == "__main__":
    main()
