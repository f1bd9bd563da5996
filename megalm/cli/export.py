import json
from typing import Annotated, Any

import typer

from megalm.cli import inference_options as inference

Out = Annotated[str, typer.Argument(metavar="OUT", help="A new folder.")]
Check = Annotated[
    bool, typer.Option(help="Compare logits with transformers'. It holds the whole model in memory, in fp32.")
]


def command(
    model: inference.Model,
    out: Out,
    kind: Annotated[
        str,
        typer.Option(
            "--format", metavar="hf|megalm", help="For transformers, or for megalm with any architecture."
        ),
    ] = "hf",
    dtype: inference.Dtype = None,
    tokenizer: inference.TokenizerName = None,
    check: Check = True,
    merge: Annotated[
        bool, typer.Option("--merge", help="Fold LoRA and IA3 into the weights, as hf always does.")
    ] = False,
    average: inference.Average = 1,
    source: inference.From = None,
    target: inference.To = None,
) -> None:
    """Write a model's weights, config and tokenizer to a folder, and describe it as JSON.

    Example: megalm export runs/demo demo-hf --dtype bf16
    """
    convert(
        model,
        out,
        dtype,
        format=kind,
        tokenizer=tokenizer,
        check=check,
        average=average,
        merge=merge,
        direction=inference.direction(source, target),
    )


def convert(model: str, out: str, dtype: str | None, **options: Any) -> None:
    from megalm.convert import export_model
    from megalm.runtime.hardware import DTYPES

    print(json.dumps(export_model(model, out, dtype=DTYPES.get(dtype or ""), **options), indent=2))
