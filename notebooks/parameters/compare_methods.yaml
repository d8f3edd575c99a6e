# gpt2 on one GPU node, with WikiText-103's training text as the database and its test text scored.
#
#   workbench run compare_methods.ipynb compared.ipynb -f parameters/compare_methods.yaml \
#       -p source wikitext-103/wiki.train.raw -p test_source wikitext-103/wiki.test.raw -p out /data/methods
#
# The datastore's keys take 1.5 kB a token: about 170 GB for this text, and twice that while they are built. Each GPU of the
# node computes a share of them. The other steps use one GPU. An interrupted run resumes.
model: openai-community/gpt2
window: 1024

database_tokens: null
tune_tokens: 200000
test_tokens: null

chunk_length: 64
index: bm25
stride: 4
num_neighbors: 1
k: 1024

device: cuda
