# The device that the named links assume: a data-centre GPU with 80 GB. Units are seconds, bytes and operations.
flops: 5e13 # a second, in float32 products
half_flops: 5e14 # in bfloat16 or float16
memory_bandwidth: 2e12
operation_seconds: 8e-6 # what the host takes to start a kernel
memory: 80e9
node_size: 8
