"""Conversations: chat templates, the tokens that are trained, and tokenized corpora. See docs/chat.md."""

# ruff: noqa: F401
from data_utils.chat.corpus import ConversationCorpus, open_conversations, source_holds_conversations
from data_utils.chat.encoding import ChatEncoder
from data_utils.chat.template import ChatTemplate
