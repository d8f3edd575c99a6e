# Continued pretraining of Llama 3.1 8B on one node of eight 80 GB GPUs: half a million tokens a step, a billion in all.
#
#   workbench run train_gpt.ipynb trained.ipynb -f parameters/train_gpt_llama.yaml -p source /data/text -p out /data/llama
#   workbench convert --load-dir /data/llama/run --save-dir /data/llama-hf --format huggingface --dtype bfloat16
#
# The model is gated, so accept its license and log in to the hub first. Any Llama, Mistral, Qwen2 or Qwen3 can take
# its place. The ranks divide the weights and the optimizer's state, and each reads only its own part of the files.
# A checkpoint takes 96 GB on disk, and as much of the node's main memory while it is written.
model: meta-llama/Llama-3.1-8B
valid_fraction: 0.001

train_steps: 2000
global_batch_size: 128
micro_batch_size: 1
seq_length: 4096
lr: 2.0e-5
warmup_steps: 100

log_every: 10
val_every: 250
val_samples: 512
save_every: 250

device: cuda
precision: bf16
compile: true
activation_checkpointing: true
dp: 8
sharded: true
