# A small Transformer-XL that shows what memory is worth, in a few minutes on two cores. Compare model.memory=0.
#   megalm train wikitext2_xl data.train=wiki.train.tokens data.valid=wiki.valid.tokens
run: {dir: runs/wikitext2_xl}
model: {arch: transformer_xl, layers: 3, hidden: 128, heads: 4, dropout: 0, memory: 64, attention_span: 64}
data: {train: [wiki.train.tokens], valid: [wiki.valid.tokens], tokenizer: byte, seq_len: 64}
train: {steps: 1000, global_batch: 24, log_every: 50, eval_every: 1000, precision: auto}
optim: {lr: 3e-3, warmup_steps: 50}
