import json
import logging
import secrets
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from megalm.cli import inference_options as inference
from megalm.runtime.errors import UserError

if TYPE_CHECKING:
    from megalm.runtime.world import World

_log = logging.getLogger(__name__)


def command(
    context: typer.Context,
    model: inference.Model,
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help="It may be repeated.")] = None,
    file: Annotated[
        str | None, Option("--input", metavar="FILE", help="A prompt a line, or JSON lines with `prompt`.")
    ] = None,
    interactive: Annotated[
        bool, Option("--interactive", help="Read prompts from the keyboard, until `stop` or Ctrl-D.")
    ] = False,
    max_new_tokens: Annotated[int | None, Option(min=0, help="By default 100.")] = None,
    greedy: Annotated[bool, Option("--greedy", help="Always take the likeliest token.")] = False,
    temperature: Annotated[float | None, Option(help="Below 1 is tamer, and above 1 wilder.")] = None,
    top_k: Annotated[int | None, Option(help="Draw among so many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Draw among those that hold this much probability.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1 makes repeats less likely.")] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End before this. It may be repeated.")
    ] = None,
    seed: Annotated[int | None, Option(help="By default a new one, which is logged.")] = None,
    batch_size: Annotated[
        int | None, Option(min=1, help="Prompts that a replica continues at once. By default 16.")
    ] = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Print rows of `prompt` and the `text` after it.")] = False,
    stream: Annotated[
        bool,
        Option("--stream", help="Print text as it is written, a prompt at a time. One prompt always is."),
    ] = False,
    window: inference.Window = None,
    nproc: inference.Nproc = None,
    tensor: inference.TensorSize = None,
    dtype: inference.Dtype = None,
    tokenizer: inference.TokenizerName = None,
) -> None:
    """Continue prompts. Settings that are not given are those of the model's generation config, or else off.

    Example: megalm generate openai-community/gpt2 --prompt "Once upon a time" --top-p 0.9
    """
    if [prompt is not None, file is not None, interactive].count(True) != 1:
        raise UserError("Give one of --prompt, --input and --interactive.")
    if stream and jsonl:
        raise UserError("--jsonl prints whole rows, so leave out --stream.")
    drawing = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    for_sampling = [name for name, value in {**drawing, "seed": seed}.items() if value is not None]
    if greedy:
        inference.refuse_unused(for_sampling, "with --greedy")
    for name, greedy_value in (("temperature", 0), ("top_k", 1)):
        if drawing[name] == greedy_value:
            others = [other for other in for_sampling if other != name]
            inference.refuse_unused(others, f"with --{name.replace('_', '-')} {greedy_value}")
    if batch_size is not None and (stream or interactive):
        inference.refuse_unused(["batch_size"], f"with {'--stream' if stream else '--interactive'}")
    given = {
        **drawing,
        "max_new_tokens": max_new_tokens,
        "repetition_penalty": repetition_penalty,
        "stop": stop,
    }
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}

    from megalm.inference import Sampling, read_prompts, resolve_sampling, show

    prompts = read_prompts(file) if file is not None else prompt or []
    Sampling(**settings)

    def use(loaded: Any, world: "World") -> None:
        if greedy:
            settings["greedy"] = True
        sampling = resolve_sampling(settings, loaded.usage.generation)
        is_random = sampling.draws and sampling.top_k != 1
        if seed is not None and not is_random:
            raise UserError(
                f"--seed means nothing, since the generation config of {model} takes the likeliest token. "
                "Leave it out, or ask for sampling with --temperature and --top-k."
            )
        settings["seed"] = world.first(lambda: secrets.randbelow(10**6)) if seed is None else seed
        if seed is None and is_random:
            _log.info("Sampling with --seed %d.", settings["seed"])
        if interactive:
            _converse(loaded, world, settings, jsonl)
        elif stream or (len(prompts) == 1 and not jsonl):
            loaded.check_prompts(prompts)
            for number, text in enumerate(prompts):
                _stream(loaded, world, text, {**settings, "number": number})
        else:
            texts = loaded.generate_each(prompts, batch_size=batch_size or 16, **settings)
            for own, text in zip(prompts, texts, strict=True):
                if world.rank == 0:
                    show(_row(own, text) if jsonl else own + text)

    inference.Job(model, nproc, tensor, dtype, tokenizer, window).run(context, use)


def _row(prompt: str, text: str) -> str:
    return json.dumps({"prompt": prompt, "text": text})


def _stream(loaded: Any, world: "World", prompt: str, settings: dict[str, Any]) -> None:
    from megalm.inference import notices_held_back, show

    waiting = prompt
    with notices_held_back():
        for piece in loaded.stream(prompt, **settings):
            if world.rank == 0:
                show(waiting + piece, end="")
            waiting = ""
        if world.rank == 0:
            show(waiting)


def _converse(loaded: Any, world: "World", settings: dict[str, Any], jsonl: bool) -> None:
    from megalm.inference import show, typed_prompts

    for number, prompt in enumerate(typed_prompts(world)):
        try:
            if not jsonl:
                _stream(loaded, world, prompt, {**settings, "number": number})
                continue
            text = "".join(loaded.stream(prompt, number=number, **settings))
            if world.rank == 0:
                show(_row(prompt, text))
        except UserError as error:
            _log.warning("%s", error)
