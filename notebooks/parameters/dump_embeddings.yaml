# Embeds a corpus with a trained retriever on every GPU of a node, in half precision.
#
#   workbench run dump_embeddings.ipynb dumped.ipynb -f parameters/dump_embeddings.yaml \
#       -p embedder /data/ict/run -p source /data/ict/corpus -p out /data/embedded
#
# For DPR's passages, pass -p evidence psgs_w100.tsv instead of a source. For more nodes, run it on each under srun.
seq_length: 256
dump: true
dtype: float16
export: null

batch_size: 512
device: cuda
