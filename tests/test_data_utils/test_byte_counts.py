import numpy as np
import pytest

from data_utils.tokenization import ByteCounter, load_tokenizer
from tests.test_data_utils import subword_tokenizers as kinds

PLAIN, MIXED = "wrap the paragraph into lines", "naïve 日本語 \ufffd  text\n🙂"


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda _: "byte", MIXED),
        (kinds.chatml, MIXED),
        (kinds.llama, PLAIN),
        (kinds.wordpiece, PLAIN),
        (kinds.plain_sentencepiece, PLAIN),
    ],
)
def test_the_tokens_of_documents_count_their_bytes_and_no_more(tmp_path, make, text):
    tokenizer = load_tokenizer(make(tmp_path))
    ids = np.array([tokenizer.eod_id, *tokenizer.encode(text)] * 2)
    assert ByteCounter(tokenizer).count(ids[1:], ids[:-1]) == 2 * len(text.encode())
