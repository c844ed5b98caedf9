# Rules about the queue and the fleet drop `instance`, so an alert is the same one after a failover.
# `runbook` is a place in the dispatcher's repository.
groups:
  - name: dispatcher-daemons
    rules:
      - alert: DispatcherDown
        expr: up{job=~"dispatcher.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer"
          runbook: docs/operators/runbook.md#daemon-down

      - alert: DispatcherNoLeader
        expr: count by (job) (up{job=~"dispatcher.*"}) unless on (job) dispatcher_leader == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No daemon leads, so nothing starts and nothing is terminated
          runbook: docs/operators/runbook.md#no-leader

      - alert: DispatcherStoreFailing
        # A retry may clear it for a moment.
        expr: avg_over_time(dispatcher_store_failing[2m]) > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refuses work for its store or its disk"
          runbook: docs/operators/runbook.md#store-failing

      - alert: DispatcherConfigRefused
        expr: >-
          increase(dispatcher_config_reloads_total{result="refused"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a config in the last hour"
          runbook: docs/operators/runbook.md#config-refused

  - name: dispatcher-jobs
    rules:
      - alert: DispatcherJobsStuck
        # Waiting for room, a limit or an operator is no fault. The range bridges the moments in
        # which a launch is tried again.
        expr: >-
          max by (job, reason) (max_over_time(dispatcher_waiting_containers{
            reason=~"boot_failures|no_capacity|pool_error|pool_starting|quota|unplaceable|worker_resting|worker_unreachable"
          }[5m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Jobs have waited for 30 minutes with the reason {{ $labels.reason }}"
          runbook: docs/operators/runbook.md#jobs-stuck

      - alert: DispatcherNothingRuns
        # Short jobs can start and end between two scrapes.
        expr: >-
          sum by (job) (dispatcher_waiting_containers{reason!~"held|paused|budget"}) > 0
          unless on (job) dispatcher_containers{state="running"} > 0
          unless on (job) increase(dispatcher_attempts_total{outcome="succeeded"}[5m]) > 0
        for: 30m
        labels: {severity: critical}
        annotations:
          summary: Jobs wait, and none has run for 30 minutes
          runbook: docs/operators/runbook.md#jobs-stuck

      - alert: DispatcherPreparationStuck
        expr: max by (job, pool) (dispatcher_longest_preparation_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: "An attempt in {{ $labels.pool }} has been preparing for over an hour"
          runbook: docs/operators/runbook.md#preparation-stuck

      - alert: DispatcherGpusIdle
        # The job's owner is told first, and has this long to act.
        expr: max by (job, pool) (dispatcher_gpu_idle_jobs) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Jobs with idle GPUs in {{ $labels.pool }}: {{ $value }}"
          runbook: docs/operators/runbook.md#gpus-idle

  - name: dispatcher-fleet
    rules:
      - alert: DispatcherBreakerOpen
        # A breaker lets one boot through after each pause, which may take until boot_timeout.
        expr: max by (job, pool) (max_over_time(dispatcher_breakers_open[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Boots keep failing in {{ $labels.pool }}"
          runbook: docs/operators/runbook.md#breaker-open

      - alert: DispatcherGpuQuarantined
        # A cloud worker with such a GPU is soon gone, and needs nobody.
        expr: sum by (job, pool) (dispatcher_gpu_quarantined) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPUs quarantined in {{ $labels.pool }}: {{ $value }}"
          runbook: docs/operators/runbook.md#gpu-quarantined

      - alert: DispatcherWorkerBarred
        expr: max by (job, pool) (dispatcher_barred_workers) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Workers barred in {{ $labels.pool }}: {{ $value }}"
          runbook: docs/operators/runbook.md#worker-barred

      - alert: DispatcherTerminationFailing
        expr: max by (job, pool) (dispatcher_longest_termination_seconds) > 900
        labels: {severity: critical}
        annotations:
          summary: "A worker in {{ $labels.pool }} has been terminating for over 15 minutes"
          runbook: docs/operators/runbook.md#termination-failing

      - alert: DispatcherPoolFailing
        expr: max by (job, pool) (dispatcher_pool_failing) == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "The driver of {{ $labels.pool }} cannot list its instances or offers"
          runbook: docs/operators/runbook.md#pool-failing

      - alert: DispatcherNetworkSuspect
        expr: max by (job, pool) (dispatcher_network_suspect) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Most workers in {{ $labels.pool }} are silent"
          runbook: docs/operators/runbook.md#network-suspect

      - alert: DispatcherForeignInstances
        expr: max by (job, pool) (dispatcher_foreign_instances) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Instances of another store in {{ $labels.pool }}: {{ $value }}"
          runbook: docs/operators/runbook.md#foreign-instances

  - name: dispatcher-spending
    rules:
      - alert: DispatcherSpendNearCap
        expr: >-
          sum by (job) (max by (job, pool) (dispatcher_hourly_cost_dollars))
          / max by (job) (dispatcher_max_hourly_cost_dollars) >= 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Workers cost {{ $value | humanizePercentage }} of max_hourly_cost"
          runbook: docs/operators/runbook.md#spend-near-its-cap

      - alert: DispatcherBudgetNearlySpent
        expr: >-
          max by (job, user) (dispatcher_budget_used_dollars / dispatcher_budget_dollars) >= 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.user }} has {{ $value | humanizePercentage }} of their budget spent or at stake
          runbook: docs/operators/runbook.md#budget-nearly-spent
