import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from megalm.cli import inference_options as inference
from megalm.cli.reading_options import TextKey
from megalm.runtime.errors import UserError

if TYPE_CHECKING:
    from megalm.runtime.world import World


def command(
    context: Context,
    model: inference.Model,
    data: Annotated[str, Option(metavar="FILE", help="Plain text, or documents as JSON lines or a table.")],
    task: Annotated[str, Option(metavar="perplexity|last-word", help="What to measure.")] = "perplexity",
    stride: Annotated[
        int | None, Option(min=1, help="Tokens between the starts of windows. By default the window size.")
    ] = None,
    text_key: TextKey = "text",
    window: inference.Window = None,
    nproc: inference.Nproc = None,
    tensor: inference.TensorSize = None,
    dtype: inference.Dtype = None,
    tokenizer: inference.TokenizerName = None,
) -> None:
    """Score a model on a text, and print the result as JSON.

    Example: megalm eval openai-community/gpt2 --data test.txt --stride 512
    """
    if task not in ("perplexity", "last-word"):
        raise UserError(f"--task is {task}. Choose perplexity or last-word.")
    if stride and task != "perplexity":
        raise UserError("--stride is for --task perplexity.")
    documents = _read(data, text_key, by_line=task == "last-word")

    def use(loaded: Any, world: "World") -> None:
        if task == "perplexity":
            scores = loaded.perplexity(documents, stride)
        else:
            scores = loaded.last_word([prompt + text for prompt, text in documents])
        if world.rank == 0:
            print(json.dumps({"model": model, "task": task, **scores}), flush=True)

    inference.Job(model, nproc, tensor, dtype, tokenizer, window).run(context, use)


def _read(data: str, text_key: str, by_line: bool) -> list[tuple[str, str]]:
    """Return (prompt, text) pairs. A plain-text file is one document, or one for each line if `by_line`."""
    from data_utils import readers

    files, documents = readers.find_files(data), []
    readers.check_options_apply(files, readers.ReadOptions(text_key=text_key))
    options = readers.ReadOptions(text_key=text_key, document="line")
    for path in files:
        if readers.file_format(path, options) == "text" and not by_line:
            documents.append(("", readers.read_text_file(path, keep_line_ends=True)))
        else:
            documents += [(record.prompt, record.text) for record in readers.read_documents([path], options)]
    if not any(text for _, text in documents):
        raise UserError(f"{data} holds no text to score.")
    return documents
