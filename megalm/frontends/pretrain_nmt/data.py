"""From the flags to the config's data and noise."""

import glob
import os
from collections.abc import Iterable

from megalm.corpora import unique_name
from megalm.frontends.flags import Flags, Keys
from megalm.frontends.pretrain_nmt.lists import matched, one_of
from megalm.runtime.errors import UserError

_UL2_SPANS = {"r": ("r", "spans"), "ll": ("x_ll", "span"), "lh": ("x_lh", "span"), "sh": ("x_sh", "spans")}
_DOMAIN_FLAGS = (
    "monolingual_domains",
    "train_domains",
    "domain_classifier_loss_weight",
    "gradient_reversal_for_domain_classifier",
)


def _files(path: str) -> list[str]:
    shards = glob.glob(f"{glob.escape(path)}.[0-9][0-9]*") if not os.path.exists(path) else []
    numbered = [shard for shard in shards if shard.rpartition(".")[2].isdecimal()]
    return sorted(numbered, key=lambda shard: int(shard.rpartition(".")[2])) or [path]


def by_language(pairs: Iterable[tuple[str, ...]]) -> dict[str, list[str]]:
    corpora: dict[str, list[str]] = {}
    for number, (lang, path) in enumerate(pairs, start=1):
        corpora[f"{lang}/{number}" if lang in corpora else lang] = _files(path)
    return corpora


def data_keys(flags: Flags) -> Keys:
    mono, share = by_language(matched(flags, "langs", "mono_src")), flags.bilingual_train_frequency
    sides = matched(flags, "train_slang", "train_tlang", "train_src", "train_tgt") if flags.train_src else []
    parallel = [
        {"from": a, "to": b, "source": _files(src), "target": _files(tgt)} for a, b, src, tgt in sides
    ]
    if not 0 <= share <= 1:
        raise UserError(f"--bilingual_train_frequency is {share:g}, but it must lie from 0 to 1.")
    if not mono and not (parallel and share):
        raise UserError(
            "Give --langs and --mono_src, or --train_src and its flags with --bilingual_train_frequency 1."
        )
    if parallel and not share:
        flags.unused("while --bilingual_train_frequency is 0", "train_src")
    if not mono and share != 1:
        flags.notices.append("With no --mono_src, every update is parallel.")
    order = one_of(flags, sorted_batching="sorted", bucketed_batching="bucketed")
    keys = {"data.mono": mono, "data.parallel": parallel, "data.order": order}
    keys["data.parallel_share"] = share if mono and parallel else None
    return keys | _domain_keys(flags, list(mono), [f"{a}-{b}" for a, b, *_ in sides])


def _domain_keys(flags: Flags, names: list[str], directions: list[str]) -> Keys:
    if (count := flags.num_domains_for_domain_classifier) <= 1:
        flags.unused("while --num_domains_for_domain_classifier is 1", *_DOMAIN_FLAGS)
        return {}
    for direction in directions:
        names.append(unique_name(direction, names))
    labelled = [
        *matched(flags, "monolingual_domains", "mono_src"),
        *matched(flags, "train_domains", "train_src"),
    ]
    return {
        "model.domains": count,
        "loss.domains": {name: label for name, (label, _) in zip(names, labelled, strict=True)},
        "loss.domain_weight": flags.domain_classifier_loss_weight,
        "loss.reverse_domain_gradient": flags.gradient_reversal_for_domain_classifier,
    }


def noise_keys(flags: Flags) -> Keys:
    spans = {"span_prediction": "span_prediction", "span_to_sentence_prediction": "span_to_sentence"}
    one_of(flags, source_masking_for_bilingual="", **spans)
    keys: Keys = {"noise.objective": one_of(flags, ul2_denoising="ul2", **spans)}
    if flags.source_masking_for_bilingual:
        flags.unused("with --source_masking_for_bilingual", "is_summarization")
        keys["noise.parallel_sources"] = "always"
    elif flags.is_summarization:
        keys["noise.parallel_sources"] = "never"
    if not flags.ul2_denoising:
        return keys
    flags.unused("with --ul2_denoising", "token_masking_probs_range", "token_masking_lambda")
    keys |= {"noise.ratio": None, "noise.span_mean": None, "noise.ul2_token": not flags.ignore_paradigm_token}
    keys["noise.ul2_prefix"] = [flags.ul2_s_min_prefix_to_keep, flags.ul2_s_max_prefix_to_keep]
    for key, (style, word) in _UL2_SPANS.items():
        endings = ("max_to_mask", f"{word}_std", f"{word}_mean")
        ratio, std, means = (getattr(flags, f"ul2_{style}_{ending}") for ending in endings)
        keys[f"noise.ul2_{key}"] = [ratio, std, *(means if isinstance(means, list) else [means])]
    return keys
