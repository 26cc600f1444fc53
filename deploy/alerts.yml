groups:
  - name: memprof
    rules:
      - alert: GpuOutOfMemory
        expr: increase(memprof_ooms_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: A job on {{ $labels.instance }} ran out of memory ({{ $labels.cause }})
          description: The post-mortem is in the agent's oom_dumps folder on that node.
      # The finding itself takes a steady rise, so this needs no "for".
      - alert: GpuMemoryLeak
        expr: sum by (instance) (memprof_findings{kind=~"leak_suspected|high_memory_growth", severity!="info"}) > 0
        labels: {severity: warning}
        annotations:
          summary: A process on {{ $labels.instance }} keeps growing
          description: /findings names the process, and `memprof track --pid` its line.
      - alert: GpuMemoryPressure
        expr: sum by (instance) (memprof_findings{kind="high_memory_pressure", severity!="info"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A GPU on {{ $labels.instance }} is nearly full, idle caches aside
      - alert: GpuMemoryHeldForNothing
        expr: memprof_findings{kind=~"orphaned_process|idle_context", severity!="info"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has an {{ $labels.kind }}"
      - alert: MemprofLosesEvents
        expr: increase(memprof_lost_events_total[15m]) > 0
        labels: {severity: info}
        annotations:
          summary: The agent on {{ $labels.instance }} lost events. Raise --ring-size
      - alert: MemprofCannotRecord
        expr: memprof_agent_recording == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} cannot write. Its disk may be full
