"""Generation by pretrain_gpt2's flags."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import mpu
from megalm.frontends.flags import Flags
from megalm.frontends.pretrain_gpt2.runs import find_model
from megalm.frontends.pretrain_gpt2.translate import (
    GENERATION_FLAGS,
    check_older,
    is_older_checkpoint,
    stated_shape,
    stated_tokenizer,
)
from megalm.inference import load, read_prompts, show, typed_prompts
from megalm.runtime.errors import UserError
from megalm.runtime.files import disk_errors
from megalm.runtime.world import PATIENCE, World

_log = logging.getLogger(__name__)

_SHAPE_FLAGS = "num_attention_heads layernorm_epsilon transformer_xl mem_length seq_length"
_SAMPLES = Path("samples")
_ALSO_USED = f"""load experiment_name seed fp16 model_parallel_size test_data_path nproc local_rank tokenizer_type
    tokenizer_path tokenizer_model_type cache_dir hierarchical {_SHAPE_FLAGS}"""


def _new_samples_file() -> Path:
    """An empty file that is named for the time. One that exists already is another job's."""
    _SAMPLES.mkdir(exist_ok=True)
    stamp, number = time.strftime("%m-%d-%H-%M"), 1
    path = _SAMPLES / f"sample-{stamp}.txt"
    while True:
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path
        number += 1
        path = _SAMPLES / f"sample-{stamp}-{number}.txt"


def write_samples(flags: Flags, world: World) -> None:
    idle = [
        name
        for name, flag in flags.flags.items()
        if not flag.idle and name not in (*GENERATION_FLAGS, *_ALSO_USED.split())
    ]
    flags.unused("in generation", *idle)
    name = find_model(flags)
    if is_older_checkpoint(name):
        check_older(flags, name)
    else:
        flags.unused(f"on {name}, which has its own shape", *_SHAPE_FLAGS.split())
    _log.info("Generating with %s.", name)
    tokenizer = stated_tokenizer(flags, name, generating=True)
    for notice in flags.notices:
        _log.warning(notice)
    if flags.model_parallel_size != world.size:
        raise UserError(
            f"Generation needs just the {flags.model_parallel_size} rank(s) of --model-parallel-size."
        )
    prompts: Iterable[str] = (
        read_prompts(flags.test_data_path) if flags.test_data_path else typed_prompts(world)
    )
    mpu.initialize_model_parallel(world.size, timeout=PATIENCE)
    model = load(
        name,
        dtype="fp16" if flags.fp16 else "fp32",
        tokenizer=tokenizer,
        world=world,
        shape=stated_shape(flags),
    )
    path: Path | None = None
    settings = {key: getattr(flags, key) for key in ("temperature", "top_k", "top_p", "seed")}
    continued = 0
    for number, prompt in enumerate(prompts):
        try:
            (ids,) = model.check_prompts([prompt])
            if len(ids) >= flags.out_seq_length:
                raise UserError(f"It has {len(ids)} tokens, which leaves none of --out-seq-length.")
        except UserError as error:
            _log.warning("Prompt %d is left out. %s", number + 1, error)
            continue
        continued += 1
        text = prompt + "".join(
            model.stream(prompt, number=number, max_new_tokens=flags.out_seq_length - len(ids), **settings)
        )
        if world.rank == 0:
            show(text)
            with disk_errors(UserError, f"{path or _SAMPLES} cannot be written"):
                path = path or _new_samples_file()
                with path.open("a", encoding="utf-8") as file:
                    file.write(text + "\n")
    mpu.destroy_model_parallel()
    if flags.test_data_path and not continued:
        raise UserError(f"Every prompt of {flags.test_data_path} was left out, so nothing was written.")
