# Pretend instance types. Each instance is an agent on this machine, and nothing is really billed.
listen: 127.0.0.1:0
scheduling:
  idle_timeout: 1s
pools:
  demo:
    driver: local
    max_workers: 6
    allow_processes: true
    instance_types:
      small: {cpus: 2, memory: 4GiB, price: 0.08}
      compute: {cpus: 16, memory: 32GiB, price: 0.68}
      memory: {cpus: 8, memory: 64GiB, price: 0.50}
