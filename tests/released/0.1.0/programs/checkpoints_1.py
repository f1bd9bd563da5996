from megalm import open_checkpoint, read_tensor

with open_checkpoint("runs/demo") as checkpoint:  # the newest intact one; it is not pruned meanwhile
    table = read_tensor(checkpoint, "embedding.tokens.weight")
