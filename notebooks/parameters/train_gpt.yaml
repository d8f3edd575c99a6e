# GPT-2 124M from scratch on one node of eight 40 GB GPUs: half a million tokens a step, ten billion in all.
#
#   workbench run train_gpt.ipynb trained.ipynb -f parameters/train_gpt.yaml -p source /data/text -p out /data/gpt
#
# On other hardware change only dp and micro_batch_size; the losses stay the same.
tokenizer: openai-community/gpt2
valid_fraction: 0.001

layers: 12
hidden: 768
heads: 12

train_steps: 20000
global_batch_size: 512
micro_batch_size: 16
seq_length: 1024
lr: 6.0e-4
warmup_steps: 700

log_every: 10
val_every: 500
val_samples: 4096
save_every: 500

device: cuda
precision: bf16
compile: true
dp: 8
