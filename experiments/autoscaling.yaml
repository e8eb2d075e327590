# Ray's real autoscaler on one machine: a head with no device, and up to two workers of one core each.
#
#   ray get-auth-token --generate
#   RAY_FAKE_CLUSTER=1 AUTOSCALER_UPDATE_INTERVAL_S=1 \
#     ray start --head --num-cpus=0 --autoscaling-config=experiments/autoscaling.yaml
#   ray job submit -- python -m raysearch.run
cluster_name: raysearch-on-one-machine
max_workers: 2
idle_timeout_minutes: 0.1

provider:
  type: external
  module: ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider
  gcs_address: 127.0.0.1:6379
  use_node_id_as_ip: true
  disable_node_updaters: true
  disable_launch_config_check: true

# The provider gives the head this name.
head_node_type: ray.head.default
available_node_types:
  ray.head.default:
    resources: {CPU: 0}
    node_config: {}
    max_workers: 0
  worker:
    resources: {CPU: 1, object_store_memory: 100000000}
    node_config: {}
    min_workers: 0
    max_workers: 2

auth: {}
file_mounts: {}
cluster_synced_files: []
initialization_commands: []
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands: []
worker_start_ray_commands: []
