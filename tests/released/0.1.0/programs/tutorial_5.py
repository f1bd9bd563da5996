from model import Regressor, examples
from torch.utils.data import StackDataset

from megalm import Trainer

trainer = Trainer(
    env_type="deepspeed+mpu", num_gpus=2, model_parallel_size=2, batch_size=32, epochs=5, lr=1e-2
)
trainer.train(Regressor(), train_dataset=StackDataset(**examples(1024)))
