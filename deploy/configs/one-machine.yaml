# Jobs run on this machine, which is measured, GPUs included. Only this machine reaches the API.
pools:
  here:
    driver: local
    # Lets the admin run jobs that have no image. They get no isolation.
    allow_processes: true
