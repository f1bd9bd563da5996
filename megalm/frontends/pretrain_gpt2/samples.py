"""Generating text with the flags of pretrain_gpt2."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import mpu
from megalm.corpora import numbered_names
from megalm.frontends.flags import Flags
from megalm.frontends.pretrain_gpt2 import translate
from megalm.frontends.pretrain_gpt2.runs import find_model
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
    """Create an empty file that is named after the time. An existing one belongs to another job."""
    _SAMPLES.mkdir(exist_ok=True)
    names = numbered_names(time.strftime("sample-%m-%d-%H-%M"))
    while True:
        path = _SAMPLES / f"{next(names)}.txt"
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            return path


def write_samples(flags: Flags, world: World) -> None:
    used = {*translate.GENERATION_FLAGS, *_ALSO_USED.split()}
    unused = [name for name, flag in flags.flags.items() if not flag.idle and name not in used]
    flags.unused("in generation", *unused)
    name = find_model(flags)
    if translate.is_older_checkpoint(name):
        translate.check_older(flags, name)
    else:
        flags.unused(f"on {name}, which has its own shape", *_SHAPE_FLAGS.split())
    _log.info("Generating with %s.", name)
    tokenizer = translate.stated_tokenizer(flags, name, generating=True)
    for notice in flags.notices:
        _log.warning(notice)
    if flags.model_parallel_size != world.size:
        raise UserError(
            f"Generation needs just the {flags.model_parallel_size} rank(s) of --model-parallel-size."
        )
    prompts_file = flags.test_data_path
    prompts: Iterable[str] = read_prompts(prompts_file) if prompts_file else typed_prompts(world)
    mpu.initialize_model_parallel(world.size, timeout=PATIENCE)
    dtype = "fp16" if flags.fp16 else "fp32"
    model = load(name, dtype=dtype, tokenizer=tokenizer, world=world, shape=translate.stated_shape(flags))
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
        room = flags.out_seq_length - len(ids)
        text = prompt + "".join(model.stream(prompt, number=number, max_new_tokens=room, **settings))
        if world.rank == 0:
            show(text)
            with disk_errors(UserError, f"{path or _SAMPLES} cannot be written"):
                path = path or _new_samples_file()
                with path.open("a", encoding="utf-8") as file:
                    file.write(text + "\n")
    mpu.destroy_model_parallel()
    if flags.test_data_path and not continued:
        raise UserError(f"Every prompt of {flags.test_data_path} was left out, so nothing was written.")
