- {name: fetch-1, command: [sleep, 1]}
- {name: fetch-2, command: [sleep, 2]}
- {name: fetch-3, command: [sleep, 1.5]}
- &align
  name: align-1
  command: [sh, -c, "echo aligning; sleep 3"]
  resources: {cpus: 12, memory: 16GiB}
- {<<: *align, name: align-2}
- {<<: *align, name: align-3}
- {name: assemble, command: [sleep, 4], resources: {cpus: 4, memory: 48GiB}}
- &count
  name: count-1
  command: [sleep, 2]
  resources: {cpus: 2, memory: 2GiB}
- {<<: *count, name: count-2}
- {<<: *count, name: count-3}
- {<<: *count, name: count-4}
- {<<: *count, name: count-5}
- {<<: *count, name: count-6}
- {name: urgent-report, command: [sleep, 1], priority: 500}
- {name: fails-on-purpose, command: [sh, -c, "echo no such sample >&2; exit 3"]}
- {name: overruns-on-purpose, command: [sleep, 600], max_runtime: 2s}
