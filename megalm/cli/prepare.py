"""`megalm prepare`: raw files to an indexed corpus."""

import json
import re
from typing import Annotated

import typer
from typer import Option


def command(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT...", help="Files, folders, quoted patterns, or prepared corpora to merge."
        ),
    ],
    output: Annotated[str, Option(metavar="PREFIX", help="Write PREFIX.bin and PREFIX.idx.")],
    tokenizer: Annotated[str, Option(metavar="NAME", help="byte, char, a path or a hub name.")],
    text_key: Annotated[str, Option(help="The JSON key or column that holds the text.")] = "text",
    prompt_key: Annotated[
        str, Option(help="The key or column that carries no loss; '' for none.")
    ] = "prompt",
    document: Annotated[str, Option(help="A document of plain text is a file, line or paragraph.")] = "file",
    file_format: Annotated[
        str | None, Option("--format", help="text, json, csv, tsv, parquet or npy. By default from the name.")
    ] = None,
    delimiter: Annotated[str | None, Option(help="A table's separator. By default from its header.")] = None,
    quotes: Annotated[bool, Option(help="Whether quote marks in a table enclose cells.")] = True,
    encoding: Annotated[
        str | None, Option(help="For files with no byte-order mark. By default UTF-8.")
    ] = None,
    skip_bad_records: Annotated[
        bool, Option("--skip-bad-records", help="Count and skip bad records instead of stopping.")
    ] = False,
    append_eod: Annotated[bool, Option(help="End each document with the end-of-document token.")] = True,
    prepend_bos: Annotated[
        bool,
        Option("--prepend-bos", help="Begin each document with the tokenizer's start token, as Llama needs."),
    ] = False,
    special_tokens: Annotated[
        str,
        Option(
            metavar="auto|markers|text",
            help="Whether text such as <|im_start|> is that token. auto keeps a rare mention as text, and "
            "stops at more.",
        ),
    ] = "auto",
    langs: Annotated[str, Option(help="Language tags for the byte or char tokenizer, as in en,de.")] = "",
    dtype: Annotated[str | None, Option(help="uint16, int32, ... By default from the vocabulary.")] = None,
    workers: Annotated[int | None, Option(help="Processes that tokenize. By default one a core.")] = None,
    job: Annotated[
        str | None,
        Option(metavar="I/N", help="Do share I (from 0) of a job array of N. Run without it to merge."),
    ] = None,
    progress: Annotated[bool, Option(help="Show progress on stderr.")] = True,
) -> None:
    """Tokenize text into Megatron's indexed format. The same command, run again after a kill, resumes.

    Example: megalm prepare 'crawl/*.jsonl' --output data/crawl --tokenizer openai-community/gpt2
    """
    from data_utils.errors import DataError
    from data_utils.indexed import is_corpus
    from data_utils.preparation import cached_alphabet, check_inputs, check_output, prepare
    from data_utils.readers import ReadOptions, check_options_apply, find_files, refuse_unnamed_json
    from data_utils.tokenization import load_tokenizer

    share = re.fullmatch(r"(\d+)/(\d+)", job or "")
    if job is not None and not share:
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
    )
    check_inputs(inputs)
    if (prepend_bos or special_tokens != "auto") and all(map(is_corpus, inputs)):
        flag = "--prepend-bos" if prepend_bos else "--special-tokens"
        raise DataError(f"{flag} is for raw files, and all the inputs are prepared. Leave it out.")
    check_output(inputs, output)
    raw = [name for name in inputs if not is_corpus(name)]
    raw_files = find_files(raw) if raw else []
    check_options_apply(raw_files, options)
    refuse_unnamed_json(raw_files, options)
    loaded = load_tokenizer(
        tokenizer,
        alphabet=lambda: cached_alphabet(inputs, options),
        langs=langs.replace(",", " ").split(),
    )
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
        job=(int(share[1]), int(share[2])) if share else None,
    )
    print(json.dumps(summary, indent=2))
