# Two BERT-base towers on one node of eight 40 GB GPUs, with 4,096 blocks in each query's batch.
#
#   workbench run train_ict.ipynb trained.ipynb -f parameters/train_ict.yaml -p source /data/wiki -p out /data/ict
#
# On other hardware change dp and micro_batch_size only: the negatives, and so the losses, stay the same.
model: google-bert/bert-base-uncased
tower: transformer
shared_towers: false
pooling: first
projection: 128
seq_length: 256
valid_fraction: 0.005

train_steps: 100000
global_batch_size: 4096
micro_batch_size: 64
lr: 1.0e-4
warmup_steps: 1000
val_every: 1000
val_samples: 16384
save_every: 1000
test_blocks: 50000

device: cuda
precision: bf16
dp: 8
