compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
num_machines: 1
mixed_precision: "no"
use_cpu: true
dynamo_config:
  dynamo_backend: ONNXRT
