"""Training on a corpus in S3, with a warm range cache, against training on its local copy.

    python benchmarks/remote_corpus.py      # about a minute of two cores

The S3 server is moto's, on loopback, from `pip install -e '.[test]'`. The model is small, so that reading weighs more
than in a real run. A ratio of 1 means that the remote corpus costs nothing.
"""

import argparse
import json
import logging
import os
import statistics
import tempfile
from pathlib import Path

import loops
import numpy as np
from moto.server import ThreadedMotoServer
from racing import Runner, race

from data_utils import CorpusWriter, IndexedCorpus, load_tokenizer
from data_utils.storage import open_file_system
from megalm.config import Config, config_from_dict

_DOCUMENTS, _DOCUMENT_TOKENS = 4096, 1000


def upload_corpus(folder: Path) -> tuple[str, str]:
    """Write a corpus of random bytes, upload it, and read it once. Return its local prefix and its URL."""
    with CorpusWriter(folder / "corpus", load_tokenizer("byte")) as writer:
        writer.add_tokens(np.random.default_rng(0).integers(256, size=_DOCUMENTS * _DOCUMENT_TOKENS))
        writer.end_documents([_DOCUMENT_TOKENS] * _DOCUMENTS)
    files, bucket = open_file_system("s3://benchmark")
    files.mkdir(bucket)
    for path in filter(Path.is_file, folder.rglob("*")):
        files.put_file(str(path), f"{bucket}/{path.relative_to(folder)}")
    np.asarray(IndexedCorpus("s3://benchmark/corpus").tokens)
    return str(folder / "corpus"), "s3://benchmark/corpus"


def config_for(corpus: str, shape: list[int]) -> Config:
    layers, heads, hidden, seq_len, batch = shape
    return config_from_dict(
        {
            "run": {"dir": "run"},
            "model": {"layers": layers, "heads": heads, "hidden": hidden, "dropout": 0.0},
            "data": {"train": corpus, "seq_len": seq_len},
            "train": {"steps": 10**6, "eval_every": 0, "save_every": 0, "global_batch": batch},
            "optim": {"schedule": "constant"},
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--steps", type=int, default=3, help="in each turn")
    shape = "layers, heads, width, context and batch"
    parser.add_argument("--shape", type=int, nargs=5, default=[4, 4, 256, 256, 8], metavar="N", help=shape)
    args = parser.parse_args()
    if min(args.turns, args.steps) < 1:
        parser.error("--turns and --steps must be at least 1")

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            AWS_ACCESS_KEY_ID="dummy",
            AWS_SECRET_ACCESS_KEY="dummy",
            AWS_DEFAULT_REGION="us-east-1",
            AWS_EC2_METADATA_DISABLED="true",
            NO_PROXY="127.0.0.1",
            no_proxy="127.0.0.1",
            CUDA_VISIBLE_DEVICES="",
            MEGALM_CACHE=f"{folder}/cache",
        )
        corpora = dict(zip(("local", "remote"), upload_corpus(Path(folder, "data")), strict=True))
        runners = {
            name: Runner(loops.megalm, [config_for(path, args.shape)]) for name, path in corpora.items()
        }
        records = race(runners, args.turns, args.steps)
    server.stop()
    ratios = [round(ratio, 3) for ratio in records["remote"].over(records["local"])]
    rates = {f"{name}_tokens_per_s": round(record.rate) for name, record in records.items()}
    print(json.dumps({**rates, "ratio": statistics.median(ratios), "ratios": ratios}))


if __name__ == "__main__":
    main()
