from typing import Annotated

from typer import Argument, Option

from megalm.cli import export
from megalm.cli import inference_options as inference


def command(
    source: Annotated[
        str, Argument(metavar="SOURCE", help="A transformers or mp_rank folder, an mBART file or a hub name.")
    ],
    out: export.Out,
    dtype: inference.Dtype = None,
    tokenizer: inference.TokenizerName = None,
    check: export.Check = True,
    heads: Annotated[
        int | None, Option(min=1, help="Attention heads. GPT-2 mp_rank files and mBART files omit them.")
    ] = None,
    seq_length: Annotated[
        int | None, Option(min=1, help="Transformer-XL's sequence length in training. By default 512.")
    ] = None,
    mem_length: Annotated[
        int | None, Option(min=0, help="Transformer-XL's memory length. By default --seq-length.")
    ] = None,
    norm_eps: Annotated[float | None, Option(help="LayerNorm epsilon of mp_rank files, if not 1e-5.")] = None,
    encoder_heads: Annotated[int | None, Option(min=1, help="mBART's encoder heads, if not --heads.")] = None,
    scale_embedding: Annotated[
        bool, Option("--scale-embedding", help="The mBART model was trained with scaled embeddings.")
    ] = False,
) -> None:
    """Convert a published model to a folder in megalm's format, and describe it as JSON.

    Example: megalm import openai-community/gpt2 models/gpt2
    """
    stated = {"heads": heads, "attention_span": seq_length, "memory": mem_length, "norm_eps": norm_eps}
    stated |= {"encoder_heads": encoder_heads, "scale_embedding": scale_embedding or None}
    shape = {key: value for key, value in stated.items() if value is not None}
    export.convert(source, out, dtype, format="megalm", tokenizer=tokenizer, check=check, shape=shape)
