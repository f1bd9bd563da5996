from data_utils import Blend, IndexedCorpus, PackedWindows, Prefetcher, split_corpus

train, valid = split_corpus(IndexedCorpus("web"), [99, 1])
sources = [PackedWindows(train, 1024, seed=1), PackedWindows(IndexedCorpus("books"), 1024, seed=1)]
blend = Blend(sources, [0.7, 0.3])

with Prefetcher(lambda step: blend.read(range(step * 8, (step + 1) * 8))) as batches:
    batch = batches.get(1_000_000)  # "tokens" and "labels", int64 [8, 1024]
