from megalm import Callback, load_config, train


class PrintNorm(Callback):
    def after_step(self, loop, result):
        print(loop.progress.step, result.grad_norm)


result = train(load_config("run.yaml", ["train.steps=10"]), callbacks=[PrintNorm()])
print(result.status, result.metrics["loss"])
