"""A replay's findings, as text for a terminal and as JSON data."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, cast

from pydantic import TypeAdapter

from megalm.config import ParallelConfig
from megalm.runtime.formatting import format_table
from megalm.tools.replay.explaining import Explanation, NormOfLayer, SampleLoss
from megalm.tools.replay.records import Job
from megalm.tools.replay.run import Replay
from megalm.tools.replay.verdict import Comparison

_SHOWN_STEPS, _SHOWN_LAYERS, _SHOWN_SOURCES = 6, 5, 10
_EXCERPT_CHARACTERS = 400
_MOST_SAMPLES = 0.8


def format_replay(replay: Replay) -> str:
    paragraphs = [summarize(replay), list(_course(replay)), _steps_table(replay)]
    # If the record has a loss that the replay does not, the replay's samples did not make it.
    if replay.verdict.status != "hardware_suspect" or replay.verdict.comes_back:
        explanation = replay.explanation
        paragraphs += [
            list(_overview(replay)),
            [line for sample in explanation.samples for line in _sample_lines(sample)],
            _sources_table(explanation),
            _layers_table("Gradient of", explanation.gradients)
            or ["This backend keeps no gradients. To see them by layer, add parallel.backend=fsdp."],
            _layers_table("Output of", explanation.outputs),
        ]
    return "\n\n".join("\n".join(map(_printable, lines)) for lines in paragraphs if lines)


def _printable(text: str) -> str:
    """Escape line breaks and control characters, so that a sample's text cannot act on the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def summarize(replay: Replay) -> list[str]:
    """The verdict, in a few sentences."""
    history, verdict, comparisons = replay.history, replay.verdict, replay.comparisons
    step = f"step {history.step:,}"
    if verdict.comes_back is None:
        lines = [f"The run recorded no loss for {step} or after it, so that cannot be compared."]
    else:
        last = comparisons[-1]
        subject = f"The recorded loss of {step}"
        if last.step != history.step:
            subject = f"The run did not log {step}. The next recorded loss, that of step {last.step:,},"
        outcome = "comes back" if verdict.comes_back else "does not come back"
        lines = [f"{subject} {outcome}: it was {last.recorded.loss:.6g}, and is {last.replayed.loss:.6g}."]

    if (departure := verdict.departure) is not None:
        lines.append(_describe_departure(departure, replay))
    elif comparisons:
        gaps = [max(column) for column in zip(*(own.gaps for own in comparisons), strict=True)]
        how = (
            f"to {gaps[0]:.1e} in the loss and {gaps[1]:.1e} in the gradient norm" if any(gaps) else "exactly"
        )
        lines.append(f"The {len(comparisons):,} recorded step(s) on the way agree {how}.")
    if (drift := verdict.drift) is not None:
        lines.append(
            f"Up to there, replays differ from each other by {drift.loss:.1e} in the loss and "
            f"{drift.grad_norm:.1e} in the gradient norm."
        )
    if verdict.status == "hardware_suspect":
        lines.append(
            "Rounding does not explain that. The hardware that ran it is suspect: run `megalm doctor` there."
        )
    elif verdict.status == "inconclusive":
        lines.append("That is no evidence against the hardware, since there may be another cause:")
        lines += [f"- {doubt}" for doubt in verdict.doubts]
    return lines


def _describe_departure(departure: Comparison, replay: Replay) -> str:
    is_of_loss = departure.gaps.loss > departure.tolerance.loss
    name, key = ("loss", "loss") if is_of_loss else ("gradient norm", "grad_norm")
    then, now = (getattr(row, key) for row in (departure.recorded, departure.replayed))
    sentence = (
        f"Step {departure.step:,} is the first that departs: its {name} was {then:.6g}, and is {now:.6g}, where the "
        f"tolerance is {getattr(departure.tolerance, key):.1e}."
    )
    before = max((own.step for own in replay.comparisons if own.step < departure.step), default=replay.start)
    unlogged = [row.step for row in replay.rows if before < row.step < departure.step]
    return sentence + (
        f" The cause may lie in the unlogged steps from {unlogged[0]:,} on." if unlogged else ""
    )


def _course(replay: Replay) -> Iterator[str]:
    history = replay.history
    if history.divergence:
        yield f"{history.divergence} This is a replay of that attempt."
    origin = history.checkpoint or "the run's first weights"
    yield f"Replayed: steps {replay.start + 1:,} to {history.stop:,}, from {origin}."
    yield f"Recorded on: {_describe(replay.recorded_by)}."
    yield f"Replayed on: {_describe(replay.replayed_by)}."


def _describe(job: Job) -> str:
    if "ranks" not in job.setting:
        return "an unknown layout"
    parallel = ParallelConfig.model_validate(job.setting["parallel"])
    return f"{parallel.describe(job.setting['ranks'])}, {parallel.backend}, {job.precision}, {job.setting['device']}"


def _number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:#.{digits}g}".rstrip(".")


def _steps_table(replay: Replay) -> list[str]:
    history, departure = replay.history, replay.verdict.departure
    recorded = {own.step: own.recorded for own in replay.comparisons}
    shown = {*[row.step for row in replay.rows if row.step <= history.step][-_SHOWN_STEPS:], history.stop}
    shown |= {departure.step - 1, departure.step} if departure else set()
    table = [["Step", "Recorded loss", "Loss", "Recorded gradient norm", "Gradient norm"]]
    for row in (row for row in replay.rows if row.step in shown):
        then = recorded.get(row.step)
        values = [then.loss if then else None, row.loss, then.grad_norm if then else None, row.grad_norm]
        table.append([f"{row.step:,}", *(_number(value, 6) for value in values)])
    return format_table(table, justify="right")


def _overview(replay: Replay) -> Iterator[str]:
    explanation, step = replay.explanation, replay.history.step
    sentence = f"In the replay, the cross entropy of step {step:,} is {_number(explanation.loss)}"
    if explanation.usual is None:
        yield f"{sentence}. There is no other step to compare it with, so the batch's median stands in."
    else:
        before = [own for own in explanation.compared_with if own < step]
        later = len(explanation.compared_with) - len(before)
        steps = [f"the {len(before)} step(s) before"] if before else []
        steps += [f"{later} later batches on the checkpoint's weights"] if later else []
        yield f"{sentence}, against a usual {_number(explanation.usual)} in {' and '.join(steps)}."
    above, batch = explanation.samples_above_usual, explanation.batch
    if not math.isfinite(explanation.loss):
        yield f"The loss of {above:,} of its {batch:,} samples is not finite."
        if first := next((own for own in explanation.outputs if not math.isfinite(own.norm)), None):
            yield f"The first output that is not finite is that of {first.layer}."
    elif not explanation.is_spike:
        yield "That is no spike."
    elif above >= _MOST_SAMPLES * batch and explanation.samples_for_half > max(1, batch / 4):
        yield (
            f"The loss has risen in {above:,} of its {batch:,} samples. That points to the weights, and so to an "
            "earlier step, unless the data has changed as a whole."
        )
    else:
        few = explanation.samples_for_half
        yield f"That is a spike, and half of the excess loss is in {few:,} of its {batch:,} samples."


def _sample_lines(sample: SampleLoss) -> Iterator[str]:
    place = ", ".join(filter(None, [sample.file, f"document {sample.document:,}"]))
    place += "" if sample.token is None else f", token {sample.token:,}"
    yield (
        f"{sample.share:4.0%} of the excess: sample {sample.row}, loss {_number(sample.loss)}, "
        f"from {sample.source} ({place})"
    )
    if sample.encoder_text is None:
        yield f"     {sample.excerpt}"
    else:
        is_cut = len(sample.encoder_text) > _EXCERPT_CHARACTERS
        yield f"     Encoder: {sample.encoder_text[:_EXCERPT_CHARACTERS]}" + "…" * is_cut
        yield f"     Decoder: {sample.excerpt}"


def _sources_table(explanation: Explanation) -> list[str]:
    table = [["Source", "Samples", "Tokens", "Loss", "Usual", "Share of the excess"]]
    for own in explanation.sources[:_SHOWN_SOURCES]:
        counts = (f"{own.samples:,}", f"{own.tokens:,}")
        table.append(
            [_printable(own.source), *counts, _number(own.loss), _number(own.usual), f"{own.share:.0%}"]
        )
    return format_table(table)


def _layers_table(title: str, norms: Sequence[NormOfLayer]) -> list[str]:
    """Those that have risen most. Of those that are not finite, the first in the model come first."""
    table = [[title, "Norm", "Usual", "Ratio", ""]]
    for own in sorted(norms, key=lambda own: -own.ratio)[:_SHOWN_LAYERS]:
        ratio = f"{own.ratio:.2f}" if own.usual and math.isfinite(own.ratio) else "-"
        table.append([own.layer, _number(own.norm), _number(own.usual), ratio, "stands out" * own.stands_out])
    return format_table(table) if norms else []


def replay_as_json(replay: Replay) -> dict[str, Any]:
    """A number that is not finite is null, as in metrics.jsonl. A step that was not logged has no "recorded"."""
    history, verdict, keys = replay.history, replay.verdict, {"loss", "grad_norm", "lr"}
    steps = {row.step: {"step": row.step, **row.model_dump(include=keys)} for row in replay.rows}
    for own in replay.comparisons:
        recorded = own.recorded.model_dump(include=keys, exclude_none=True)
        steps[own.step] |= {
            "recorded": recorded,
            "gap": own.gaps._asdict(),
            "tolerance": own.tolerance._asdict(),
        }
    found = {
        "run": replay.run,
        "step": history.step,
        "status": verdict.status,
        "comes_back": verdict.comes_back,
        "first_departure": verdict.departure and verdict.departure.step,
        "drift": verdict.drift and verdict.drift._asdict(),
        "other_causes": verdict.doubts,
        "summary": summarize(replay),
        "divergence": history.divergence,
        "checkpoint": history.checkpoint,
        "recorded_on": _describe(replay.recorded_by),
        "replayed_on": _describe(replay.replayed_by),
        "steps": list(steps.values()),
        "explanation": asdict(replay.explanation),
    }
    return cast(dict[str, Any], TypeAdapter(Any).dump_python(found, mode="json"))
