"""Elastic weight consolidation (Kirkpatrick et al. 2017). It works on the backend's shards, outside the passes."""

import logging
from contextlib import closing
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megalm.config import Config, LossConfig
from megalm.contracts import Batch, LocalShard, LossTerm, Shard
from megalm.corpora import check_files, has_conversations, open_corpora
from megalm.parallel import TorchBackend
from megalm.research.heads import calibrated
from megalm.runtime.errors import RunFailed
from megalm.tasks import make_task
from megalm.tasks.losses import Loss, ModelOutputs, has_label, once_per_step, real_rows
from megalm.training.run.state import StartingJob

_log = logging.getLogger(__name__)


class _Anchor(NamedTuple):
    weight: LocalShard
    fisher: Tensor
    start: Tensor


class Consolidation(Loss):
    """The sum of F (w - w0)^2, where F is the Fisher information on `loss.ewc_data` at the initial weights w0."""

    keys = ("loss.ewc",)
    unsupported = {
        "parallel.backend=deepspeed": "it works on the weights' shards, which DeepSpeed keeps to itself",
        "train.cuda_graphs": "its penalty is computed outside the micro-batch",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.terms = [LossTerm("ewc", config.loss.ewc)]
        self._anchors: list[_Anchor] = []

    def check(self, tokenizer: object) -> list[str]:
        check_files(remembered_config(self.config).data, self.config.run.dir)
        return []

    def before_loading(self, job: StartingJob) -> None:
        backend = job.loop.backend
        assert isinstance(backend, TorchBackend)
        self._anchors = [
            _Anchor(weight, torch.zeros_like(weight.tensor), torch.zeros_like(weight.tensor))
            for weight in backend.trained
        ]
        backend.before_update = self._add_gradients

    def after_loading(self, job: StartingJob) -> None:
        def inputs(config: Config) -> tuple[Any, ...]:
            return config.loss.ewc_data, config.loss.ewc_batches, config.model.train_only

        if job.saved_config is None or inputs(job.saved_config) != inputs(self.config):
            self._estimate_fisher(job)

    def _estimate_fisher(self, job: StartingJob) -> None:
        world, config, examples = job.loop.world, remembered_config(self.config), 0
        _log.info("Weighing the parameters on %d batches of loss.ewc_data.", self.config.loss.ewc_batches)
        with world.taking_its_time():
            tokenizer = job.setup.corpora.tokenizer
            has_chats = any(has_conversations(source, config.data) for source in config.data.train)
            chat = job.setup.usage.chat_encoder(tokenizer) if has_chats else None
            corpora = world.each(lambda: open_corpora(config, tokenizer, chat=chat))
        with closing(make_task(config, corpora, world.device)) as task:
            for step in range(1, self.config.loss.ewc_batches + 1):
                batches = task.micro_batches(step)
                counters = {"tokens": has_label, "rows": real_rows}
                own = {
                    name: sum(int(count(batch).sum()) for batch in batches)
                    for name, count in counters.items()
                }
                tokens, rows = (total // config.parallel.replica_size for total in world.sum(own).values())
                factors = torch.zeros(len(task.terms), device=world.device)
                factors[0] = 1 / max(tokens, 1)
                job.loop.backend.differentiate(batches, task.loss_sums, factors)
                task.finish_step(ran=True)
                world.tick()
                examples += rows
                for weight, fisher, _ in self._anchors:
                    if weight.tensor.grad is not None:
                        fisher.addcmul_(weight.tensor.grad, weight.tensor.grad)
        for weight, fisher, start in self._anchors:
            fisher.div_(max(examples, 1))
            start.copy_(weight.tensor.detach())
        if world.any(not all(shard.tensor.isfinite().all() for shard in self.shards())):
            raise RunFailed(
                "The gradients on loss.ewc_data are not finite. If the run is in fp16, try bf16 or fp32."
            )

    def shards(self) -> list[Shard]:
        shards = []
        for weight, fisher, start in self._anchors:
            shards += weight.shards(fisher, ".fisher") + weight.shards(start, ".start")
        return shards

    @torch.no_grad()
    def before_step(self, batches: list[Batch]) -> None:
        self._applies = "twin" not in batches[0]  # Such a batch trains only the encoder's unification.
        # The penalty, and any temperature minus 1.
        totals = torch.zeros(2, device=self._anchors[0].fisher.device)
        for weight, fisher, start in self._anchors:
            if weight.copy == 0:
                totals[0] += (fisher * (weight.tensor - start).square()).sum()
                totals[1] += (weight.tensor - 1).sum() if weight.name == "embedding.temperature" else 0
        totals = totals.to(batches[0]["labels"].device)
        if dist.is_initialized():
            dist.all_reduce(totals)
        self._penalty, self._temperature = totals[0], totals[1] + 1

    @torch.no_grad()
    def _add_gradients(self, loss_scale: float) -> None:
        factor = 2 * self._applies * self.terms[0].weight * loss_scale * self._temperature
        factor = factor.to(self._anchors[0].fisher.device)
        for weight, fisher, start in self._anchors:
            if weight.tensor.grad is not None:
                weight.tensor.grad.addcmul_(fisher * factor, weight.tensor - start)

    def counts(self, batch: Batch) -> list[Tensor]:
        return [once_per_step(batch)]

    def sums(self, outputs: ModelOutputs) -> list[Tensor]:
        return [calibrated(outputs, self._penalty)]


def remembered_config(config: Config) -> Config:
    """The config of a run on `loss.ewc_data` with the plain loss."""
    data = config.loss.ewc_data
    keys: dict[str, Any] = {"parallel": [], "valid_mono": {}, "valid_parallel": []}
    keys |= {"valid": [], "test": [], "split": None}
    if config.model.has_encoder:
        keys["mono"] = data
    else:
        keys["train"] = [{"path": path, "name": name} for name, path in data.items()]
    plain_loss = LossConfig(temperature=config.loss.temperature)
    return config.replace("data", **keys).model_copy(update={"loss": plain_loss})
