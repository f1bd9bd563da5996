"""`megalm tokenizer`: train a tokenizer."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from megalm.cli import reading_options as reading


def command(
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help="Files, folders or patterns. de=PATH gives a language.")
    ],
    output: Annotated[Path, Option(metavar="DIR", help="The folder to save the tokenizer in.")],
    vocab_size: Annotated[int, Option(help="The number of tokens, special ones included.")],
    langs: Annotated[str, Option(help="Languages that get a tag, separated by commas: en,de.")] = "",
    model: Annotated[str, Option(help="bpe or unigram.")] = "bpe",
    sample_chars: Annotated[int, Option(help="The most characters to train on.")] = 50_000_000,
    temperature: Annotated[float, Option(help="1 samples languages by size. Higher evens them out.")] = 5.0,
    seed: Annotated[int, Option(help="The seed for sampling the training text.")] = 0,
    chat_tokens: Annotated[
        bool, Option(help="Reserve <|im_start|> and <|im_end|>, and save a chat template that uses them.")
    ] = True,
    text_key: reading.TextKey = "text",
    file_format: Annotated[
        str | None, Option("--format", help="text, json, csv, tsv, parquet or arrow.")
    ] = None,
    encoding: reading.Encoding = None,
    delimiter: reading.Delimiter = None,
    quotes: reading.Quotes = True,
    skip_bad_records: reading.SkipBadRecords = False,
) -> None:
    """Train a BPE or unigram tokenizer, and print its tokens per character for each language as JSON.

    Example: megalm tokenizer train.en train.de --langs en,de --vocab-size 8000 --output tokenizer
    """
    from data_utils.readers import ReadOptions, check_options_apply, read_texts
    from data_utils.tokenization import describe_tokenizer, files_by_language, train_tokenizer

    output = output.expanduser()
    languages = langs.replace(",", " ").split()
    options = ReadOptions(
        text_key=text_key,
        format=file_format,
        encoding=encoding,
        delimiter=delimiter,
        quotes=quotes,
        skip_bad_records=skip_bad_records,
    )
    groups = files_by_language(inputs, languages)
    input_files = [path for files in groups.values() for path in files]
    _check_output(output, [path for path in input_files if isinstance(path, Path)])
    check_options_apply(input_files, options)
    tokenizer, reports = train_tokenizer(
        {group: read_texts(files, options) for group, files in groups.items()},
        vocab_size,
        model=model.lower(),
        langs=languages,
        sample_chars=sample_chars,
        temperature=temperature,
        seed=seed,
        chat_tokens=chat_tokens,
    )
    tokenizer.save(output)
    rows = {
        group: {**asdict(report), "tokens_per_character": round(report.tokens_per_character, 4)}
        for group, report in reports.items()
    }
    print(json.dumps({**describe_tokenizer(output), "languages": rows}, indent=2))


def _check_output(output: Path, input_files: list[Path]) -> None:
    """Refuse an unusable --output before training, which may take long."""
    from data_utils.errors import DataError
    from data_utils.tokenization import check_new_tokenizer_fits

    existing = next(path for path in (output, *output.absolute().parents) if os.path.exists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise DataError(f"{existing} is not a folder that can be written to. Choose another --output.")
    replaced = {path.resolve() for path in check_new_tokenizer_fits(output)}
    for path in input_files:
        if path.resolve() in replaced:
            raise DataError(f"{path} is an input, and would be overwritten. Choose another --output.")
