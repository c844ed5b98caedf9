# This machine first, and EC2 for whatever does not fit on it. Check the prices for your region.
cluster: lab
pools:
  here:
    driver: local
  aws:
    driver: ec2
    options:
      region: us-east-1
    max_workers: 16
    instance_types:
      m7i.large: {cpus: 2, memory: 8GiB, disk: 50GiB, price: 0.1008}
      m7i.4xlarge: {cpus: 16, memory: 64GiB, disk: 200GiB, price: 0.8064}
      g5.xlarge:
        cpus: 4
        memory: 16GiB
        disk: 200GiB
        price: 1.006
        gpu: {count: 1, model: A10G, memory: 22GiB, capability: "8.6"}
