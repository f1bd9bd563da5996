"""`megalm prepare`: raw files to an indexed corpus."""

import json
import re
from typing import Annotated

from typer import Argument, Option

from megalm.cli import reading_options as reading


def command(
    inputs: Annotated[
        list[str],
        Argument(metavar="INPUT...", help="Files, folders, quoted patterns, URLs, or corpora to merge."),
    ],
    output: Annotated[str, Option(metavar="PREFIX", help="Write PREFIX.bin and PREFIX.idx.")],
    tokenizer: Annotated[str, Option(metavar="NAME", help="byte, char, a path or a hub name.")],
    text_key: reading.TextKey = "text",
    prompt_key: Annotated[
        str, Option(help="The key or column that holds a prompt, which gets no loss. '' means none.")
    ] = "prompt",
    document: Annotated[str, Option(help="A document of plain text is a file, line or paragraph.")] = "file",
    file_format: Annotated[
        str | None,
        Option(
            "--format", help="text, json, csv, tsv, parquet, arrow, npy or tokens. By default from the name."
        ),
    ] = None,
    token_dtype: Annotated[
        str | None, Option(help="uint16 or uint32, for token files with no header.")
    ] = None,
    delimiter: reading.Delimiter = None,
    quotes: reading.Quotes = True,
    encoding: reading.Encoding = None,
    skip_bad_records: reading.SkipBadRecords = False,
    append_eod: Annotated[bool, Option(help="End each document with the end-of-document token.")] = True,
    prepend_bos: Annotated[
        bool, Option("--prepend-bos", help="Start each document with the BOS token, as Llama needs.")
    ] = False,
    special_tokens: Annotated[
        str,
        Option(
            metavar="auto|markers|text",
            help="Whether text such as <|im_start|> is read as that special token. auto keeps rare mentions "
            "as text, and stops with an error if they are common.",
        ),
    ] = "auto",
    langs: Annotated[str, Option(help="Language tags for the byte or char tokenizer, as in en,de.")] = "",
    dtype: Annotated[str | None, Option(help="uint16, int32, ... By default to fit the vocabulary.")] = None,
    workers: Annotated[int | None, Option(help="Tokenizer processes. By default one per core.")] = None,
    job: Annotated[
        str | None, Option(metavar="I/N", help="Do shard I (from 0) of N. Run again without it to merge.")
    ] = None,
    progress: Annotated[bool, Option(help="Show progress on stderr.")] = True,
) -> None:
    """Tokenize text into Megatron's indexed format. If it is killed, run the same command again to resume.

    Example: megalm prepare 'crawl/*.jsonl' --output data/crawl --tokenizer openai-community/gpt2
    """
    from data_utils.errors import DataError
    from data_utils.indexed import is_corpus
    from data_utils.preparation import cached_alphabet, check_inputs, check_output, prepare, raw_files
    from data_utils.readers import ReadOptions, check_options_apply, holds_conversations, refuse_unnamed_json
    from data_utils.tokenization import load_tokenizer

    shard = re.fullmatch(r"(\d+)/(\d+)", job or "")
    if job is not None and not shard:
        raise DataError(f"--job is {job!r}. Give this job's number and the count of jobs, as in 0/8.")
    options = ReadOptions(
        text_key=text_key,
        prompt_key=prompt_key,
        document=document,
        delimiter=delimiter,
        encoding=encoding,
        skip_bad_records=skip_bad_records,
        format=file_format,
        quotes=quotes,
        token_dtype=token_dtype,
    )
    check_inputs(inputs, options)
    if (prepend_bos or special_tokens != "auto") and all(map(is_corpus, inputs)):
        flag = "--prepend-bos" if prepend_bos else "--special-tokens"
        raise DataError(f"{flag} is for raw files, and all the inputs are prepared. Leave it out.")
    check_output(inputs, output)
    raw = raw_files(inputs)
    check_options_apply(raw, options)
    refuse_unnamed_json(raw, options)
    if raw and holds_conversations(raw[0], options):
        raise DataError(
            f"{raw[0]} holds conversations, which need a model's chat template. List the file in data.train "
            "as it is. `megalm inspect CONFIG` tokenizes it ahead of the run."
        )
    languages = langs.replace(",", " ").split()
    loaded = load_tokenizer(tokenizer, alphabet=lambda: cached_alphabet(inputs, options), langs=languages)
    summary = prepare(
        inputs,
        output,
        loaded,
        options,
        append_eod=append_eod,
        prepend_bos=prepend_bos,
        special_tokens=special_tokens,
        workers=workers,
        progress=progress,
        dtype=dtype,
        job=(int(shard[1]), int(shard[2])) if shard else None,
    )
    print(json.dumps(summary, indent=2))
