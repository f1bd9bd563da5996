import json
import logging
import secrets
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from megalm.cli import inference_options as inference
from megalm.runtime.errors import UserError

if TYPE_CHECKING:
    from data_utils.readers import Conversation
    from megalm.inference import Dialogue
    from megalm.runtime.world import World

_log = logging.getLogger(__name__)


def command(
    context: Context,
    model: inference.Model,
    prompt: Annotated[list[str] | None, Option(metavar="TEXT", help="Text to continue. Repeatable.")] = None,
    file: Annotated[
        str | None, Option("--input", metavar="FILE", help="One prompt per line, or JSONL with `prompt`.")
    ] = None,
    interactive: Annotated[
        bool, Option("--interactive", help="Read prompts from the keyboard, until `stop` or Ctrl-D.")
    ] = False,
    chat: Annotated[
        bool, Option("--chat", help="Answer each prompt through the model's chat template.")
    ] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt of --chat.")] = None,
    max_new_tokens: Annotated[int | None, Option(min=0, help="Tokens to generate. By default 100.")] = None,
    greedy: Annotated[bool, Option("--greedy", help="Always take the likeliest token.")] = False,
    temperature: Annotated[float | None, Option(help="Divides the logits. Higher is more random.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from this many of the likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Nucleus sampling: the probability mass to keep.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1 makes repeats less likely.")] = None,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="Stop before TEXT. Repeatable.")] = None,
    seed: Annotated[int | None, Option(help="Sampling seed. By default a new one, which is logged.")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Prompts per replica. By default 16.")] = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Print JSON lines with `prompt` and `text`.")] = False,
    stream: Annotated[
        bool, Option("--stream", help="Print text as it is generated. A single prompt is always streamed.")
    ] = False,
    window: inference.Window = None,
    nproc: inference.Nproc = None,
    tensor: inference.TensorSize = None,
    dtype: inference.Dtype = None,
    tokenizer: inference.TokenizerName = None,
) -> None:
    """Continue prompts. Options that are not given come from the model's generation config, or else are off.

    With --chat, the prompts are messages to answer, and --interactive holds one conversation.

    Example: megalm generate openai-community/gpt2 --prompt "Once upon a time" --top-p 0.9
    """
    if [prompt is not None, file is not None, interactive].count(True) != 1:
        raise UserError("Give one of --prompt, --input and --interactive.")
    if system is not None and not chat:
        inference.refuse_unused(["system"], "without --chat")
    if stream and jsonl:
        raise UserError("--jsonl prints whole rows, so leave out --stream.")
    sampling_options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    for_sampling = [name for name, value in {**sampling_options, "seed": seed}.items() if value is not None]
    if greedy:
        inference.refuse_unused(for_sampling, "with --greedy")
    for name, greedy_value in (("temperature", 0), ("top_k", 1)):
        if sampling_options[name] == greedy_value:
            others = [other for other in for_sampling if other != name]
            inference.refuse_unused(others, f"with --{name.replace('_', '-')} {greedy_value}")
    if batch_size is not None and (stream or interactive):
        inference.refuse_unused(["batch_size"], f"with {'--stream' if stream else '--interactive'}")
    given = dict(sampling_options, max_new_tokens=max_new_tokens, repetition_penalty=repetition_penalty)
    settings: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    settings["stop"] = stop or ()

    from megalm.inference import (
        Dialogue,
        Sampling,
        read_chat_prompts,
        read_prompts,
        resolve_sampling,
        show,
        with_system_prompt,
    )

    read = read_chat_prompts if chat else read_prompts
    prompts: list[Any] = read(file) if file is not None else prompt or []
    if chat:
        prompts = [with_system_prompt(message, system) for message in prompts]
    Sampling(**settings)  # Refuse bad values before loading the model.

    def use(loaded: Any, world: "World") -> None:
        if chat:
            _ = loaded.chat_encoder  # A model with no template is refused before anything is typed.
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
            fits = partial(loaded.has_room, new_tokens=sampling.max_new_tokens)
            _run_interactively(loaded, world, settings, jsonl, Dialogue(system, fits) if chat else None)
        elif stream or (len(prompts) == 1 and not jsonl):
            loaded.check_prompts(prompts)
            for number, text in enumerate(prompts):
                _stream(loaded, world, text, {**settings, "number": number})
        else:
            texts = loaded.generate_each(prompts, batch_size=batch_size or 16, **settings)
            for start, text in zip(prompts, texts, strict=True):
                if world.rank == 0:
                    show(_json_row(start, text) if jsonl else _echo(start) + text)

    inference.Job(model, nproc, tensor, dtype, tokenizer, window).run(context, use)


def _echo(prompt: "str | Conversation") -> str:
    """A continuation is printed after its prompt, and an answer on its own."""
    return prompt if isinstance(prompt, str) else ""


def _json_row(prompt: "str | Conversation", text: str) -> str:
    asked = {"prompt": prompt} if isinstance(prompt, str) else {"messages": prompt.messages}
    return json.dumps({**asked, "text": text})


def _stream(loaded: Any, world: "World", prompt: "str | Conversation", settings: dict[str, Any]) -> str:
    from megalm.inference import notices_held_back, show

    unprinted, text = _echo(prompt), ""
    with notices_held_back():
        for piece in loaded.stream(prompt, **settings):
            if world.rank == 0:
                show(unprinted + piece, end="")
            unprinted, text = "", text + piece
        if world.rank == 0:
            show(unprinted)
    return text


def _run_interactively(
    loaded: Any, world: "World", settings: dict[str, Any], jsonl: bool, dialogue: "Dialogue | None"
) -> None:
    from megalm.inference import show, typed_prompts

    for number, line in enumerate(typed_prompts(world)):
        try:
            prompt: Any = dialogue.asking(line) if dialogue else line
            if jsonl:
                text = "".join(loaded.stream(prompt, number=number, **settings))
                if world.rank == 0:
                    show(_json_row(prompt, text))
            else:
                text = _stream(loaded, world, prompt, {**settings, "number": number})
            if dialogue:
                dialogue.record(prompt, text)
        except UserError as error:
            _log.warning("%s", error)
