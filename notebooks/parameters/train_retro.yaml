# A Retro of GPT-2 124M's size in the paper's form, and then its baseline, on one node of eight 40 GB GPUs.
#
#   workbench run train_retro.ipynb trained.ipynb -f parameters/train_retro.yaml -p retro_dir /data/retro -p out /data/runs
#
# retro_dir is a folder from build_retro with chunks of 64 tokens, or a Megatron work directory, which keeps its own
# length: add -p seq_length None. To retrofit GPT-2 in this form, add -p base openai-community/gpt2 -p freeze_base true.
# On other hardware change only dp and micro_batch_size; the losses stay the same.
tokenizer: openai-community/gpt2
chunk_length: 64
seq_length: 1024

layers: 12
hidden: 768
heads: 12
encoder_layers: 2
retro_layers: [6, 9, 12]
num_neighbors: 2
cross_attention: paper

train_steps: 20000
global_batch_size: 256
micro_batch_size: 8
lr: 6.0e-4
warmup_steps: 700
schedule: cosine
weight_decay: 0.1

log_every: 10
val_every: 500
val_samples: 2048
save_every: 500
eval_chunks: 50000

device: cuda
precision: bf16
compile: true
dp: 8
