from typing import Annotated

import typer

from megalm.cli import export
from megalm.cli import inference_options as inference


def command(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A folder of transformers or of mp_rank files, a file of mBART's, or a hub name.",
        ),
    ],
    out: export.Out,
    dtype: inference.Dtype = None,
    tokenizer: inference.TokenizerName = None,
    check: export.Check = True,
    heads: Annotated[
        int | None, typer.Option(min=1, help="For mp_rank files of GPT-2, and mBART's, which do not tell.")
    ] = None,
    seq_length: Annotated[
        int | None,
        typer.Option(min=1, help="For those of Transformer-XL: the length in training. By default 512."),
    ] = None,
    mem_length: Annotated[int | None, typer.Option(min=0, help="And its memory. By default as long.")] = None,
    norm_eps: Annotated[float | None, typer.Option(help="For mp_rank files, if it is not 1e-5.")] = None,
    encoder_heads: Annotated[int | None, typer.Option(min=1, help="For mBART's, if not --heads.")] = None,
    scale_embedding: Annotated[
        bool, typer.Option("--scale-embedding", help="For mBART's, if it was so trained.")
    ] = False,
) -> None:
    """Convert a published model to a folder in megalm's format, and describe it as JSON.

    Example: megalm import openai-community/gpt2 models/gpt2
    """
    stated = {"heads": heads, "attention_span": seq_length, "memory": mem_length, "norm_eps": norm_eps}
    stated |= {"encoder_heads": encoder_heads, "scale_embedding": scale_embedding or None}
    shape = {key: value for key, value in stated.items() if value is not None}
    export.convert(source, out, dtype, format="megalm", tokenizer=tokenizer, check=check, shape=shape)
