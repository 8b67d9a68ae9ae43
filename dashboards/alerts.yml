# Alert rules for Prometheus 2.42 or later. docs/alerts.md has a runbook for each.
#
# The scrape job's name must contain "hipleak". In Kubernetes, set honor_labels, so that pod,
# namespace and container name the traced workload rather than hipleak's own pod.
groups:
  - name: hipleak-workloads
    rules:
      # An alert's labels are its identity, so they come from hipleak_process_info alone. Whatever
      # can change while a process leaks (resources, rates, limits) is looked up for the text.
      - alert: HipleakProcessLeaking
        expr: |
          hipleak_process_info
          and on (job, instance, pid) hipleak_leak_state == 2
        # There is no `for`, as the verdict has done the waiting. This bridges missed scrapes.
        keep_firing_for: 5m
        labels:
          severity: warning
        annotations:
          summary: A process is leaking GPU runtime objects.
          description: &live-process >-
            {{ $labels.comm }} (pid {{ $labels.pid }}
            {{- with $labels.unit }}, unit {{ . }}{{ end }}
            {{- with $labels.namespace }}, namespace {{ . }}{{ end }}
            {{- with $labels.pod }}, pod {{ . }}{{ end }}
            {{- with $labels.container }}, container {{ . }}{{ end }}
            {{- with $labels.hpc_job }}, Slurm job {{ . }}{{ end }}) on {{ $labels.instance }}
            {{- $process := printf "job=%q,instance=%q,pid=%q" $labels.job $labels.instance $labels.pid }}
            {{- range $index, $leak := printf "hipleak_leak_state{%s} == 2" $process | query | sortByLabel "resource" }}
            {{- $resource := printf "%s,resource=%q" $process $leak.Labels.resource }}
            {{ if $index }}and{{ else }}leaks{{ end }} {{ $leak.Labels.resource }}
            {{- range printf "3600 * hipleak_growth_bytes_per_second{%s} > 0" $resource | query }}
            at {{ humanize1024 .Value }}B an hour
            {{- else }}
            {{- range printf "ceil(3600 * hipleak_growth_objects_per_second{%s} > 0)" $resource | query }}
            at {{ humanize .Value }} an hour
            {{- else }} (paused for now){{ end }}
            {{- end }}
            {{- else }} is growing, though no GPU object is known to leak{{ end }}.
            {{- range printf "bottomk(1, ceil(hipleak_exhaustion_seconds{%s}))" $process | query }}
            It reaches its {{ .Labels.limit }} limit in {{ humanizeDuration .Value }}.
            {{- else }} No limit is in sight.{{ end }}
            Run `hipleak report {{ $labels.pid }}` there for the evidence.

      # The only rule that pages. It needs the verdict too: a model that loads also has a forecast.
      - alert: HipleakExhaustionSoon
        expr: |
          hipleak_process_info
          and on (job, instance, pid) hipleak_leak_state == 2
          and on (job, instance, pid) hipleak_exhaustion_seconds < 3600
        for: 1m
        keep_firing_for: 5m
        labels:
          severity: critical
        annotations:
          summary: A leaking process will hit a limit within an hour.
          description: *live-process

      # Heap, driver memory, descriptors or mappings. The wait outlasts the loading of a model.
      - alert: HipleakLimitApproaching
        expr: |
          hipleak_process_info
          and on (job, instance, pid) hipleak_exhaustion_seconds < 4 * 3600
          unless on (job, instance, pid) hipleak_leak_state == 2
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: A GPU process keeps growing and will hit a limit within four hours.
          description: *live-process

      - alert: HipleakOOMKilledWhileLeaking
        expr: hipleak_casualty_timestamp_seconds{cause="oom_kill", resource!=""}
        labels:
          severity: warning
        annotations:
          summary: The kernel killed a leaking process for lack of memory.
          description: &ended-process >-
            {{ $labels.comm }} (pid {{ $labels.pid }}
            {{- with $labels.unit }}, unit {{ . }}{{ end }}
            {{- with $labels.namespace }}, namespace {{ . }}{{ end }}
            {{- with $labels.pod }}, pod {{ . }}{{ end }}
            {{- with $labels.container }}, container {{ . }}{{ end }}
            {{- with $labels.hpc_job }}, Slurm job {{ . }}{{ end }}) on {{ $labels.instance }}
            {{ if eq $labels.cause "oom_kill" }}was OOM-killed{{ else }}ended{{ end }}
            at {{ (toTime $value).Format "2006-01-02 15:04 MST" }}
            {{- with $labels.resource }} while leaking {{ . }}. Its successor is likely to leak too.
            {{- else }}. No GPU object was known to leak.{{ end }}
            Run `hipleak report {{ $labels.pid }}` there for the evidence.

      - alert: HipleakEndedWhileLeaking
        expr: hipleak_casualty_timestamp_seconds{cause="exit", resource!=""}
        labels:
          severity: warning
        annotations:
          summary: A process ended while it was leaking.
          description: *ended-process

      - alert: HipleakOOMKilled
        expr: hipleak_casualty_timestamp_seconds{cause="oom_kill", resource=""}
        labels:
          severity: info
        annotations:
          summary: The kernel killed a GPU process for lack of memory.
          description: *ended-process

      # One alert for the fleet, as one upgrade answers it. Nearly every release has some advisory,
      # so this names only those that ordinary programs run into.
      - alert: HipleakKnownLeakyRuntime
        expr: |
          count by (job, runtime, version, advisory) (
            hipleak_advisory_info{advisory=~"hip-event-signal-leak|hip-memcpy-signal-leak"}
          )
        for: 15m
        keep_firing_for: 1h
        labels:
          severity: info
        annotations:
          summary: A runtime version with a publicly reported leak is in use.
          description: >-
            {{ $labels.runtime }} {{ $labels.version }} may be affected by {{ $labels.advisory }}.
            Processes that use it: {{ $value }}. `hipleak report PID` gives the fix for each.

      # Page faults are left out: they are mostly bugs in one program, which then fails by itself.
      - alert: HipleakGPUFault
        expr: increase(hipleak_gpu_faults_total{kind!="page_fault"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: The GPU driver logged a hang, a reset or a memory error.
          description: >-
            amdgpu on {{ $labels.instance }} logged a fault of kind {{ $labels.kind }} in the last
            15 minutes. `journalctl -k -g amdgpu` there shows it.

  - name: hipleak-itself
    rules:
      - alert: HipleakDown
        expr: up{job=~".*hipleak.*"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: hipleak cannot be scraped.
          description: Leaks on {{ $labels.instance }} go unreported, as its scrapes fail.

      - alert: HipleakNotScraped
        expr: absent(up{job=~".*hipleak.*"})
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Prometheus has no hipleak target.
          description: >-
            No scrape job with "hipleak" in its name has a target, so nothing would notice a
            daemon that is down.

      # Asks whether the timestamp moves, not how old it is, so that a wrong clock does no harm.
      - alert: HipleakStalled
        expr: |
          hipleak_ready == 0
          or (hipleak_ready and changes(hipleak_snapshot_timestamp_seconds[5m]) == 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: hipleak answers, but is not sampling.
          description: >-
            hipleak on {{ $labels.instance }}
            {{ if eq $value 0.0 }}has not become ready{{ else }}keeps serving the same figures{{ end }},
            so leaks there go unreported.

      - alert: HipleakBlind
        expr: sum without (status) (hipleak_libraries{status="failed"}) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: hipleak cannot probe a runtime library that is in use.
          description: >-
            hipleak on {{ $labels.instance }} failed to probe {{ $value }} of the
            {{ $labels.runtime }} libraries in use, and sees no calls into those.
            `hipleak status` there gives the reason.

      # Other losses cost call sites or precision, but hide no leak.
      - alert: HipleakMissingProcesses
        expr: sum without (cause) (increase(hipleak_lost_total{cause="process_table_full"}[10m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: hipleak has no room to count some processes.
          description: >-
            The process table on {{ $labels.instance }} is full, so the calls of further processes
            are not counted.

      - alert: HipleakResourceNotCounted
        expr: count by (job, resource, version) (hipleak_disabled_resource_info)
        for: 15m
        keep_firing_for: 1h
        labels:
          severity: info
        annotations:
          summary: hipleak cannot count one resource of a runtime.
          description: >-
            Leaks of {{ $labels.resource }} in version {{ $labels.version }} of its runtime go
            unseen. Hosts affected: {{ $value }}. `hipleak status` there gives the reason.
