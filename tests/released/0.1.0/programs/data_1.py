from data_utils import CorpusWriter, IndexedCorpus, ReadOptions, load_tokenizer, open_corpus, prepare

tokenizer = load_tokenizer("byte")
corpus = open_corpus(["notes.txt"], tokenizer, ReadOptions(document="paragraph"))  # through the cache
print(len(corpus), corpus.num_tokens, tokenizer.decode(corpus[0]))

prepare(["notes.txt"], "data/notes", tokenizer)

with CorpusWriter("data/own", tokenizer) as writer:
    writer.add_document([*tokenizer.encode("Hello"), tokenizer.eod_id])
tokens = IndexedCorpus("data/own").tokens  # memory-mapped
