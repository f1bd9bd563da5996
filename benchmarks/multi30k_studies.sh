#!/usr/bin/env bash
# The short studies of docs/performance.md, each a few minutes of one core.
#
#   bash benchmarks/multi30k_studies.sh STUDY...      few, denoise, tuned, lora, ewc, ewc_strong, student, distilled
#
# Run it in the folder of the Multi30k recipe. Those that fine-tune need denoise, and distilled needs that recipe's run.
set -euo pipefail

config=$(dirname "${BASH_SOURCE[0]}")/../configs/multi30k.yaml
head -2000 train.en >few.en
head -2000 train.de >few.de
sed -n 2001,15500p train.en >mono.en # No sentence here has its translation there.
sed -n '15501,$p' train.de >mono.de

short=(model.dropout=0.25 'train={steps: 600, global_tokens: 1024, eval_every: 200, eval_samples: 300}' 'optim={warmup_steps: 50, cooldown_steps: 360}')
few=('data.parallel=[{from: en, to: de, source: few.en, target: few.de}]' "${short[@]}")
held_out='data.valid_mono={en: val.en, de: val.de}'
tuned=("${few[@]}" model.init_from=runs/denoise "$held_out")
anchored=("${tuned[@]}" 'loss={ewc_batches: 50, ewc_data: {en: mono.en, de: mono.de}}')
student=("${short[@]}" 'model={layers: 1, dropout: 0.1}')

for study in "$@"; do
  case $study in
  few) keys=("${few[@]}") ;;
  denoise)
    keys=('data={parallel: [], valid_parallel: [], mono: {en: mono.en, de: mono.de}}' "$held_out")
    keys+=("${short[@]}" model.dropout=0.1 'train={steps: 1200, eval_every: 600}' optim.cooldown_steps=600)
    ;;
  tuned) keys=("${tuned[@]}") ;;
  lora) keys=("${tuned[@]}" 'model={lora_rank: 16, train_only: lora_adapter}' optim.lr=1e-2) ;;
  ewc) keys=("${anchored[@]}" loss.ewc=1e4) ;;
  ewc_strong) keys=("${anchored[@]}" loss.ewc=1e6) ;;
  student) keys=("${student[@]}") ;;
  distilled) keys=("${student[@]}" 'loss={parent: runs/multi30k, parent_dropout: 0}') ;;
  *) echo "There is no study $study." >&2 && exit 2 ;;
  esac
  megalm train "$config" "run.dir=runs/$study" "${keys[@]}"
  [[ $study == denoise ]] ||
    megalm translate "runs/$study" --input test.en --reference test.de --bleu-tokenizer none --output "runs/$study.de"
done
