# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one of a pair dies, and the other takes over
    interval: 1m
    input_series:
      - series: 'up{job="dispatcher", instance="a"}'
        values: 1x4 0x10
      - series: 'up{job="dispatcher", instance="b"}'
        values: 1x15
      - series: 'up{job="node", instance="a"}'
        values: 0x15
      - series: 'dispatcher_leader{job="dispatcher", instance="a"}'
        values: 1x4 stale
      - series: 'dispatcher_leader{job="dispatcher", instance="b"}'
        values: 0x5 1x9
    alert_rule_test:
      - {alertname: DispatcherDown, eval_time: 6m, exp_alerts: []}
      - alertname: DispatcherDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: dispatcher, instance: a, severity: warning}
            exp_annotations:
              summary: a does not answer
              runbook: docs/operators/runbook.md#daemon-down
      - {alertname: DispatcherNoLeader, eval_time: 5m, exp_alerts: []}
      - {alertname: DispatcherNoLeader, eval_time: 8m, exp_alerts: []}

  - name: both answer, and neither leads
    interval: 1m
    input_series:
      - series: 'up{job="dispatcher", instance="a"}'
        values: 1x10
      - series: 'up{job="dispatcher", instance="b"}'
        values: 1x10
      - series: 'dispatcher_leader{job="dispatcher", instance="a"}'
        values: 1x2 0x7
      - series: 'dispatcher_leader{job="dispatcher", instance="b"}'
        values: 0x10
      - series: 'dispatcher_leader{job="dispatcher-other", instance="a"}'
        values: 1x10
    alert_rule_test:
      - {alertname: DispatcherNoLeader, eval_time: 4m, exp_alerts: []}
      - alertname: DispatcherNoLeader
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: dispatcher, severity: critical}
            exp_annotations:
              summary: No daemon leads, so nothing starts and nothing is terminated
              runbook: docs/operators/runbook.md#no-leader
      - {alertname: DispatcherDown, eval_time: 6m, exp_alerts: []}

  - name: the only daemon dies
    interval: 1m
    input_series:
      - series: 'up{job="dispatcher", instance="a"}'
        values: 1x2 0x7
      - series: 'dispatcher_leader{job="dispatcher", instance="a"}'
        values: 1x2 stale
    alert_rule_test:
      - alertname: DispatcherNoLeader
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: dispatcher, severity: critical}
            exp_annotations:
              summary: No daemon leads, so nothing starts and nothing is terminated
              runbook: docs/operators/runbook.md#no-leader

  - name: the store fails for a moment, and later for good
    interval: 1m
    input_series:
      - series: 'dispatcher_store_failing{job="dispatcher", instance="a"}'
        values: 0 0 1 0 0 0 1x6
    alert_rule_test:
      - {alertname: DispatcherStoreFailing, eval_time: 3m, exp_alerts: []}
      - alertname: DispatcherStoreFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: dispatcher, instance: a, severity: critical}
            exp_annotations:
              summary: a refuses work for its store or its disk
              runbook: docs/operators/runbook.md#store-failing

  - name: a reload is accepted, and the next is refused
    interval: 1m
    input_series:
      - series: 'dispatcher_config_reloads_total{job="dispatcher", instance="a", result="accepted"}'
        values: 0 1x80
      - series: 'dispatcher_config_reloads_total{job="dispatcher", instance="a", result="refused"}'
        values: 0x5 1x75
    alert_rule_test:
      - {alertname: DispatcherConfigRefused, eval_time: 4m, exp_alerts: []}
      - alertname: DispatcherConfigRefused
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: dispatcher, instance: a, result: refused, severity: warning}
            exp_annotations:
              summary: a refused a config in the last hour
              runbook: docs/operators/runbook.md#config-refused
      - {alertname: DispatcherConfigRefused, eval_time: 70m, exp_alerts: []}

  - name: a quota holds jobs back across a retry and a failover, while others wait for room
    interval: 1m
    input_series:
      - series: 'dispatcher_waiting_containers{job="dispatcher", instance="a", reason="quota"}'
        values: 3x10 stale 3x8 stale
      - series: 'dispatcher_waiting_containers{job="dispatcher", instance="b", reason="quota"}'
        values: _x22 3x20
      - series: 'dispatcher_waiting_containers{job="dispatcher", instance="a", reason="max_workers"}'
        values: 900x40
      - series: 'dispatcher_containers{job="dispatcher", instance="a", state="running"}'
        values: 5x40
    alert_rule_test:
      - {alertname: DispatcherJobsStuck, eval_time: 29m, exp_alerts: []}
      - alertname: DispatcherJobsStuck
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: dispatcher, reason: quota, severity: warning}
            exp_annotations:
              summary: Jobs have waited for 30 minutes with the reason quota
              runbook: docs/operators/runbook.md#jobs-stuck
      - {alertname: DispatcherNothingRuns, eval_time: 35m, exp_alerts: []}

  - name: jobs wait and none runs, until short ones do
    interval: 1m
    input_series:
      - series: 'dispatcher_waiting_containers{job="dispatcher", instance="a", reason="booting"}'
        values: 3x80
      - series: 'dispatcher_containers{job="dispatcher", instance="a", state="running"}'
        values: 0x80
      - series: 'dispatcher_attempts_total{job="dispatcher", instance="a", outcome="succeeded"}'
        values: 0x40 1+1x39
    alert_rule_test:
      - {alertname: DispatcherNothingRuns, eval_time: 29m, exp_alerts: []}
      - alertname: DispatcherNothingRuns
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: dispatcher, severity: critical}
            exp_annotations:
              summary: Jobs wait, and none has run for 30 minutes
              runbook: docs/operators/runbook.md#jobs-stuck
      - {alertname: DispatcherNothingRuns, eval_time: 80m, exp_alerts: []}

  - name: jobs wait because someone said so
    interval: 1m
    input_series:
      - series: 'dispatcher_waiting_containers{job="dispatcher", instance="a", reason="held"}'
        values: 3x40
      - series: 'dispatcher_waiting_containers{job="dispatcher", instance="a", reason="paused"}'
        values: 3x40
      - series: 'dispatcher_waiting_containers{job="dispatcher", instance="a", reason="budget"}'
        values: 3x40
    alert_rule_test:
      - {alertname: DispatcherNothingRuns, eval_time: 40m, exp_alerts: []}
      - {alertname: DispatcherJobsStuck, eval_time: 40m, exp_alerts: []}

  - name: a pull never ends
    interval: 1m
    input_series:
      - series: 'dispatcher_longest_preparation_seconds{job="dispatcher", instance="a", pool="aws"}'
        values: 0+60x70
    alert_rule_test:
      - {alertname: DispatcherPreparationStuck, eval_time: 59m, exp_alerts: []}
      - alertname: DispatcherPreparationStuck
        eval_time: 62m
        exp_alerts:
          - exp_labels: {job: dispatcher, pool: aws, severity: warning}
            exp_annotations:
              summary: An attempt in aws has been preparing for over an hour
              runbook: docs/operators/runbook.md#preparation-stuck

  - name: a breaker opens, lets a boot through, and later stays closed
    interval: 1m
    input_series:
      - series: 'dispatcher_breakers_open{job="dispatcher", instance="a", pool="aws"}'
        values: 0x2 1x4 0x9 1x9 0x20
    alert_rule_test:
      - {alertname: DispatcherBreakerOpen, eval_time: 2m, exp_alerts: []}
      - alertname: DispatcherBreakerOpen
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: dispatcher, pool: aws, severity: warning}
            exp_annotations:
              summary: Boots keep failing in aws
              runbook: docs/operators/runbook.md#breaker-open
      - {alertname: DispatcherBreakerOpen, eval_time: 46m, exp_alerts: []}

  - name: a lab's GPU stays quarantined, and a cloud's goes with its worker
    interval: 1m
    input_series:
      - series: 'dispatcher_gpu_quarantined{job="dispatcher", instance="a", pool="lab", worker="w-1", gpu="GPU-1"}'
        values: 1x15
      - series: 'dispatcher_gpu_quarantined{job="dispatcher", instance="a", pool="lab", worker="w-1", gpu="GPU-2"}'
        values: 0x15
      - series: 'dispatcher_gpu_quarantined{job="dispatcher", instance="a", pool="aws", worker="w-2", gpu="GPU-3"}'
        values: 1x3 stale
    alert_rule_test:
      - {alertname: DispatcherGpuQuarantined, eval_time: 3m, exp_alerts: []}
      - alertname: DispatcherGpuQuarantined
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: dispatcher, pool: lab, severity: warning}
            exp_annotations:
              summary: "GPUs quarantined in lab: 1"
              runbook: docs/operators/runbook.md#gpu-quarantined

  - name: one pool's GPUs go back to work, and another's stay idle
    interval: 1m
    input_series:
      - series: 'dispatcher_gpu_idle_jobs{job="dispatcher", instance="a", pool="lab"}'
        values: 2x70
      - series: 'dispatcher_gpu_idle_jobs{job="dispatcher", instance="a", pool="aws"}'
        values: 1x40 0x29
    alert_rule_test:
      - {alertname: DispatcherGpusIdle, eval_time: 59m, exp_alerts: []}
      - alertname: DispatcherGpusIdle
        eval_time: 62m
        exp_alerts:
          - exp_labels: {job: dispatcher, pool: lab, severity: warning}
            exp_annotations:
              summary: "Jobs with idle GPUs in lab: 2"
              runbook: docs/operators/runbook.md#gpus-idle

  - name: one pool's workers go in time, and another's stays
    interval: 1m
    input_series:
      - series: 'dispatcher_longest_termination_seconds{job="dispatcher", instance="a", pool="aws"}'
        values: 0+60x20
      - series: 'dispatcher_longest_termination_seconds{job="dispatcher", instance="a", pool="azure"}'
        values: 120x20
    alert_rule_test:
      - {alertname: DispatcherTerminationFailing, eval_time: 14m, exp_alerts: []}
      - alertname: DispatcherTerminationFailing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: dispatcher, pool: aws, severity: critical}
            exp_annotations:
              summary: A worker in aws has been terminating for over 15 minutes
              runbook: docs/operators/runbook.md#termination-failing

  - name: a worker is barred in one pool
    interval: 1m
    input_series:
      - series: 'dispatcher_barred_workers{job="dispatcher", instance="a", pool="aws"}'
        values: 1x20
      - series: 'dispatcher_barred_workers{job="dispatcher", instance="a", pool="lab"}'
        values: 0x20
    alert_rule_test:
      - {alertname: DispatcherWorkerBarred, eval_time: 9m, exp_alerts: []}
      - alertname: DispatcherWorkerBarred
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: dispatcher, pool: aws, severity: warning}
            exp_annotations:
              summary: "Workers barred in aws: 1"
              runbook: docs/operators/runbook.md#worker-barred

  - name: a driver fails in one pool
    interval: 1m
    input_series:
      - series: 'dispatcher_pool_failing{job="dispatcher", instance="a", pool="aws"}'
        values: 1x20
      - series: 'dispatcher_pool_failing{job="dispatcher", instance="a", pool="lab"}'
        values: 0x20
    alert_rule_test:
      - {alertname: DispatcherPoolFailing, eval_time: 9m, exp_alerts: []}
      - alertname: DispatcherPoolFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: dispatcher, pool: aws, severity: critical}
            exp_annotations:
              summary: The driver of aws cannot list its instances or offers
              runbook: docs/operators/runbook.md#pool-failing

  - name: workers fall silent together in one pool
    interval: 1m
    input_series:
      - series: 'dispatcher_network_suspect{job="dispatcher", instance="a", pool="aws"}'
        values: 1x20
      - series: 'dispatcher_network_suspect{job="dispatcher", instance="a", pool="lab"}'
        values: 0x20
    alert_rule_test:
      - {alertname: DispatcherNetworkSuspect, eval_time: 4m, exp_alerts: []}
      - alertname: DispatcherNetworkSuspect
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: dispatcher, pool: aws, severity: critical}
            exp_annotations:
              summary: Most workers in aws are silent
              runbook: docs/operators/runbook.md#network-suspect

  - name: another store has an instance in one pool
    interval: 1m
    input_series:
      - series: 'dispatcher_foreign_instances{job="dispatcher", instance="a", pool="aws"}'
        values: 1x20
      - series: 'dispatcher_foreign_instances{job="dispatcher", instance="a", pool="lab"}'
        values: 0x20
    alert_rule_test:
      - {alertname: DispatcherForeignInstances, eval_time: 14m, exp_alerts: []}
      - alertname: DispatcherForeignInstances
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: dispatcher, pool: aws, severity: warning}
            exp_annotations:
              summary: "Instances of another store in aws: 1"
              runbook: docs/operators/runbook.md#foreign-instances

  - name: two pools together come near the cap, and a cluster without one does not
    interval: 1m
    input_series:
      - series: 'dispatcher_hourly_cost_dollars{job="dispatcher", instance="a", pool="aws"}'
        values: 10x40
      - series: 'dispatcher_hourly_cost_dollars{job="dispatcher", instance="a", pool="azure"}'
        values: 7x19 9x20
      - series: 'dispatcher_max_hourly_cost_dollars{job="dispatcher", instance="a"}'
        values: 20x40
      - series: 'dispatcher_hourly_cost_dollars{job="dispatcher-other", instance="a", pool="aws"}'
        values: 99x40
    alert_rule_test:
      - {alertname: DispatcherSpendNearCap, eval_time: 19m, exp_alerts: []}
      - alertname: DispatcherSpendNearCap
        eval_time: 36m
        exp_alerts:
          - exp_labels: {job: dispatcher, severity: warning}
            exp_annotations:
              summary: Workers cost 95% of max_hourly_cost
              runbook: docs/operators/runbook.md#spend-near-its-cap

  - name: one user comes near their budget
    interval: 1m
    input_series:
      - series: 'dispatcher_budget_dollars{job="dispatcher", instance="a", user="ann"}'
        values: 100x20
      - series: 'dispatcher_budget_used_dollars{job="dispatcher", instance="a", user="ann"}'
        values: 89x9 92x10
      - series: 'dispatcher_budget_dollars{job="dispatcher", instance="a", user="bob"}'
        values: 1000x20
      - series: 'dispatcher_budget_used_dollars{job="dispatcher", instance="a", user="bob"}'
        values: 95x20
    alert_rule_test:
      - {alertname: DispatcherBudgetNearlySpent, eval_time: 9m, exp_alerts: []}
      - alertname: DispatcherBudgetNearlySpent
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: dispatcher, user: ann, severity: warning}
            exp_annotations:
              summary: ann has 92% of their budget spent or at stake
              runbook: docs/operators/runbook.md#budget-nearly-spent
