# Model parallelism: the devices of a node form one replica. The other choices of this group build on this file.
_target_: lightning_mp.HybridParallelStrategy
model_parallel_size: null
data_parallel_size: null
plan: {}
dry_run: true
min_shard_size: null
layerwise: false
context_parallel: false
shared_memory: true
shard_optimizer: false
shard_weights: false
sequence_parallel: false
activation_checkpointing: false
sharded_checkpoint: false
keep_sharded: null
timeout: null
start_method: null
