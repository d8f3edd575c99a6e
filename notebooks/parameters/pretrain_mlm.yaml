# Continues roberta-base on one node of eight 40 GB GPUs: 2^18 tokens a step.
#
#   workbench run pretrain_mlm.ipynb trained.ipynb -f parameters/pretrain_mlm.yaml -p input_dir /data/text -p out /data/mlm
#
# On other hardware keep batch_size * grad_accum * gpu_count * node_count at 512.
model: FacebookAI/roberta-base
seqlen: 512
train_dev_split: 0.005
num_preprocessing_workers: 16

lr: 1.0e-5
train_steps: 3000
warmup_steps: 1000
val_every: 500
val_batches: 50
batch_size: 32
grad_accum: 2

bf16: true
compile: true
num_workers: 2
gpu_count: 8
