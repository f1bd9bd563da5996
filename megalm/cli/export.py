import json
from typing import Annotated, Any

from typer import Argument, Option

from megalm.cli import inference_options as inference

Out = Annotated[str, Argument(metavar="OUT", help="The folder to create.")]
Check = Annotated[
    bool, Option(help="Compare the logits with those of transformers. This loads the whole model in fp32.")
]


def command(
    model: inference.Model,
    out: Out,
    kind: Annotated[
        str, Option("--format", metavar="hf|megalm", help="hf is for transformers. megalm fits any model.")
    ] = "hf",
    dtype: inference.Dtype = None,
    tokenizer: inference.TokenizerName = None,
    check: Check = True,
    merge: Annotated[
        bool, Option("--merge", help="Merge LoRA and IA3 into the weights. The hf format always does.")
    ] = False,
    average: inference.Average = 1,
    ema: Annotated[
        bool, Option("--ema", help="Write the moving average that train.ema_decay keeps.")
    ] = False,
    source: inference.From = None,
    target: inference.To = None,
) -> None:
    """Write a model's weights, config and tokenizer to a folder, and describe it as JSON.

    Example: megalm export runs/demo demo-hf --dtype bf16
    """
    options = {"average": average, "merge": merge, "direction": inference.direction(source, target)}
    convert(model, out, dtype, format=kind, tokenizer=tokenizer, check=check, ema=ema, **options)


def convert(model: str, out: str, dtype: str | None, **options: Any) -> None:
    from megalm.convert import export_model
    from megalm.runtime.hardware import DTYPES

    print(json.dumps(export_model(model, out, dtype=DTYPES.get(dtype or ""), **options), indent=2))
