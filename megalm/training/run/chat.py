"""What a run on conversations needs: a chat template, document masking, and an end token for generation."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from data_utils.chat import ChatEncoder
from data_utils.chat.template import is_template_text
from data_utils.readers import read_text_file
from data_utils.sampling import ConversationWindows
from data_utils.tokenization import Tokenizer
from megalm.config import Config, SourceConfig
from megalm.convert import Usage
from megalm.corpora import Corpora, WindowCorpora, has_conversations
from megalm.runtime.errors import UserError
from megalm.training.run.origin import Origin

_KEYS_FOR_TEXT = ("append_eod", "prompt_key")


class Chat(NamedTuple):
    """The config and the usage as conversations need them. Without conversations, there is no `encoder`."""

    config: Config
    usage: Usage
    encoder: ChatEncoder | None


def settle_chat(config: Config, usage: Usage, origin: Origin | None, tokenizer: Tokenizer) -> Chat:
    data = config.data
    if (given := _given_template(config, usage, origin)) is not None:
        usage = usage.model_copy(update={"chat_template": given, "named_chat_templates": {}})
        usage.chat_encoder(tokenizer)  # It refuses a template that does not run.
    remembered = [SourceConfig(path=paths) for paths in config.loss.ewc_data.values()]
    sources = [] if config.model.has_encoder else [*data.train, *data.valid, *data.test, *remembered]
    if not (chats := [source for source in sources if has_conversations(source, data)]):
        return Chat(config, usage, None)
    if config.samples == "stream":
        raise UserError(
            f"{chats[0].path[0]} holds conversations, which are never cut, and data.samples is stream. Set it to "
            "packed or document, and model.memory to 0."
        )
    if usage.chat_template is None:
        usage = _with_tokenizers_template(usage, data.tokenizer, tokenizer)
    if (encoder := usage.chat_encoder(tokenizer)) is None:
        raise UserError(
            f"{chats[0].path[0]} holds conversations, and neither the model nor its tokenizer has a chat "
            "template. Set data.chat_template to a jinja file."
        )
    if any(source in chats for source in data.train):
        _check_same_template(config, usage, origin)
        usage = usage.model_copy(update={"generation": _stopping_at_turn_end(usage, encoder)})
        if config.samples == "packed":
            config = config.replace("data", reset_attention=True, reset_positions=True)
    return Chat(config, usage, encoder)


def _given_template(config: Config, usage: Usage, origin: Origin | None) -> str | None:
    value = config.data.chat_template
    if value is None or is_template_text(value):
        return value
    path = os.path.expanduser(value)
    if os.path.isfile(path):
        return read_text_file(path)
    if origin is not None and origin.config is not None and origin.config.data.chat_template == value:
        return usage.chat_template  # The file is gone, and the checkpoint has its text.
    raise UserError(
        f"data.chat_template is {value}, which is neither a file nor the text of a jinja template."
    )


def _check_same_template(config: Config, usage: Usage, origin: Origin | None) -> None:
    """Name the cause when a resumed run would get other tokens from the same files."""
    if origin is None or origin.kind != "resume" or origin.config is None:
        return
    is_allowed = {"data", "data.train"} & set(config.run.allow_changes)
    has_changed = origin.model.usage.chat_template not in (None, usage.chat_template)
    if has_changed and origin.config.data.train == config.data.train and not is_allowed:
        keys = "data.train,data.split" if config.data.split else "data.train"
        raise UserError(
            f"data.chat_template differs from the template that {origin.model.path} was trained with. Remove the key "
            f"to keep that one, or go on with the new tokens by 'run.allow_changes=[{keys}]'."
        )


def _with_tokenizers_template(usage: Usage, name: str | None, tokenizer: Tokenizer) -> Usage:
    named = Usage().with_tokenizer(name)
    templates = {
        "chat_template": named.chat_template or tokenizer.default_chat_template,
        "named_chat_templates": named.named_chat_templates,
    }
    return usage.model_copy(update=templates)


def _stopping_at_turn_end(usage: Usage, encoder: ChatEncoder) -> dict[str, object]:
    """Return the generation config, with the end-of-turn token among its end tokens."""
    end_ids = usage.end_ids(encoder.tokenizer)
    if encoder.end_id is None or encoder.end_id in end_ids:
        return usage.generation
    return {**usage.generation, "eos_token_id": [*end_ids, encoder.end_id]}


def chat_notices(config: Config, corpora: Corpora) -> Iterator[str]:
    """Report the conversations that the run leaves out, and the keys that conversations ignore."""
    if not isinstance(corpora, WindowCorpora):
        return
    held_out_key = "eval_seq_len" if config.data.eval_seq_len else "seq_len"
    sets = [(windows, "seq_len") for windows in corpora.train.values()]
    sets += [(windows, held_out_key) for windows in (*corpora.valid.values(), *corpora.test.values())]
    chats = [(windows, key) for windows, key in sets if isinstance(windows, ConversationWindows)]
    for windows, key in chats:
        if windows.too_long:
            total = windows.too_long + windows.conversations
            yield (
                f"Left out of {windows.name}: {windows.too_long:,} of its {total:,} conversations, which are longer "
                f"than data.{key} ({windows.seq_len:,}). The longest has {windows.longest:,} tokens."
            )
    for corpus in {windows.corpus.name: windows.corpus for windows, _ in chats}.values():
        if corpus.unanswered:
            yield f"Left out of {corpus.name}: {corpus.unanswered:,} conversation(s) with no assistant turn."
        if corpus.bad_records:
            yield f"Left out of {corpus.name}: {corpus.bad_records:,} bad record(s)."
    if chats and len(chats) == len(sets):
        markers = ["special_tokens"] if config.data.special_tokens == "markers" else []
        for key in (*config.data.changed(*_KEYS_FOR_TEXT), *markers):
            yield f"data.{key} has no effect on conversations, whose special tokens the chat template places."
