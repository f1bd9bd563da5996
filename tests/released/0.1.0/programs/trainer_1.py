from megalm import Trainer, accuracy_metric

trainer = Trainer(env_type="pytorchDDP", num_gpus=2, batch_size=32, epochs=3, lr=1e-3)
trainer.train(model, train_dataset=train, valid_dataset=valid, metric_methods=[("accuracy", accuracy_metric)])
