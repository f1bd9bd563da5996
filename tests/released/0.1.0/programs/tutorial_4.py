from model import Regressor, examples

import megalm


def loss(model):
    return model(**examples(16))["loss"]


if __name__ == "__main__":
    verdict = megalm.verify_model(Regressor, loss, nproc=2)
    assert verdict, str(verdict)
