import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Context, Option

from megalm.cli import inference_options as inference
from megalm.cli.reading_options import Encoding
from megalm.runtime.environment import rank_environment
from megalm.runtime.errors import UserError

if TYPE_CHECKING:
    from megalm.runtime.world import World

_log = logging.getLogger(__name__)


def command(
    context: Context,
    model: inference.Model,
    file: Annotated[str, Option("--input", metavar="FILE", help="Plain text, with one input per line.")],
    source: inference.From = None,
    target: inference.To = None,
    reference: Annotated[str | None, Option(metavar="FILE", help="References, for BLEU and chrF.")] = None,
    output: Annotated[
        str | None, Option(metavar="FILE", help="Write the lines here. BLEU then goes to stdout, not stderr.")
    ] = None,
    beam: Annotated[int | None, Option(help="Beam size. By default 4.")] = None,
    length_penalty: Annotated[float | None, Option(help="Divide scores by length to this power.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="Above 1 makes repeats less likely.")] = None,
    no_repeat_ngram: Annotated[int | None, Option(help="Never repeat an n-gram of this size.")] = None,
    no_source_ngram: Annotated[int | None, Option(help="Never copy a source n-gram of this size.")] = None,
    max_length: Annotated[
        float | None, Option(help="As a multiple of the source's length, by default 2. -N means N tokens.")
    ] = None,
    min_length: Annotated[float | None, Option(help="In the units of --max-length. By default 0.1.")] = None,
    all_beams: Annotated[bool, Option("--all-beams", help="Print all beams and scores as JSON.")] = False,
    keep_special_tokens: Annotated[
        bool, Option("--keep-special-tokens", help="Keep special tokens, such as masks, in the output.")
    ] = False,
    score: Annotated[bool, Option("--score", help="Print each reference's loss as JSON instead.")] = False,
    bleu_tokenizer: Annotated[
        str | None, Option(metavar="auto|13a|none|intl|zh|char", help="By default chosen by target language.")
    ] = None,
    lowercase: Annotated[bool, Option("--lowercase", help="Ignore case in BLEU and chrF.")] = False,
    batch_size: Annotated[int, Option(min=1, help="Lines that a replica translates at once.")] = 32,
    encoding: Encoding = None,
    average: inference.Average = 1,
    window: inference.Window = None,
    nproc: inference.Nproc = None,
    tensor: inference.TensorSize = None,
    dtype: inference.Dtype = None,
    tokenizer: inference.TokenizerName = None,
) -> None:
    """Translate or summarise, one line out for each line in. A model's generation config replaces the defaults.

    Example: megalm translate runs/ende --input test.en --from en --to de --reference test.de
    """
    from data_utils.readers import find_files, read_lines, read_pairs
    from data_utils.seq2seq import pair_files
    from megalm.config import Search, TranslateConfig
    from megalm.inference import check_output, make_search, show, translation_scores, write_output

    given = context.params
    settings = {key: given[key] for key in Search.model_fields if given.get(key) is not None}
    make_search(settings)  # Refuse bad values before loading the model.
    inference.direction(source, target)
    _refuse_unused_options(given, list(settings))
    known = get_args(TranslateConfig.model_fields["bleu_tokenizer"].annotation)
    if bleu_tokenizer not in (None, *known):
        raise UserError(f"--bleu-tokenizer is {bleu_tokenizer}. Choose one of {', '.join(known)}.")
    sources, references = (find_files([file]), []) if reference is None else pair_files([file], [reference])
    pairs = list(read_pairs(sources, references, encoding)) if references else []
    lines = list(read_lines(sources, encoding))
    env = rank_environment()
    if output is not None and (env is None or env.rank == 0):  # Only that rank writes.
        check_output(
            Path(output).expanduser(), [path for path in (*sources, *references) if isinstance(path, Path)]
        )

    def use(loaded: Any, world: "World") -> None:
        best: list[str] = []
        summary: dict[str, Any] = {}

        def translated() -> Iterator[str]:
            options = {"batch_size": batch_size, "keep_special_tokens": keep_special_tokens, **settings}
            for beams in loaded.hypotheses(lines, source, target, **options):
                best.append(beams[0][0])
                scored = [{"text": text, "score": beam_score} for text, beam_score in beams]
                yield json.dumps(scored) if all_beams else best[-1]

        rows = translated()
        if score:
            losses = loaded.score(pairs, source, target, batch_size=batch_size)
            total, count = map(sum, zip(*losses, strict=True))
            summary = {"loss": total / count, "tokens": count}
            rows = (json.dumps({"loss": loss, "tokens": tokens}) for loss, tokens in losses)
        if output is not None and world.rank == 0:
            write_output(Path(output).expanduser(), "".join(f"{row}\n" for row in rows))
        else:
            for row in rows:  # Every rank must iterate, since that runs the search.
                if world.rank == 0:
                    show(row)
        if world.rank == 0 and pairs:
            references = [text for _, text in pairs]
            language = target or (loaded.usage.direction or (None, None))[1]
            summary = summary or translation_scores(
                best[: len(pairs)], references, bleu_tokenizer or "auto", lowercase, language
            )
            report = _log.info if output is None else show
            report(json.dumps({**summary, "lines": len(pairs)}))

    inference.Job(model, nproc, tensor, dtype, tokenizer, window, average, translates=True).run(context, use)


def _refuse_unused_options(options: dict[str, Any], search_options: list[str]) -> None:
    for_bleu = [name for name in ("bleu_tokenizer", "lowercase") if options[name]]
    for_search = [*search_options, *(name for name in ("all_beams", "keep_special_tokens") if options[name])]
    if options["reference"] is None:
        inference.refuse_unused([*for_bleu, *(["score"] if options["score"] else [])], "without --reference")
    if options["score"]:
        inference.refuse_unused([*for_bleu, *for_search], "with --score")
    if options["beam"] == 1 and options["length_penalty"] is not None and not options["all_beams"]:
        inference.refuse_unused(["length_penalty"], "with --beam 1")
