# Prometheus alert rules for gpu-mode. Set metrics_path in prologd.toml, and list this file under rule_files.
groups:
  - name: gpu-mode
    rules:
      - alert: GpuModeNodeFault
        expr: increase(gpu_mode_faults_total[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} had a node fault: {{ $labels.cause }}. Run gpu-mode doctor there."

      - alert: GpuModeDaemonDoesNotAnswer
        expr: increase(gpu_mode_unanswered_hooks_total[15m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "prologd on {{ $labels.instance }} did not answer a job, so the node may be drained."

      # The timer has prologd write the file every five minutes. A daemon that never started has written no time.
      - alert: GpuModeMetricsAreStale
        expr: >-
          time() - gpu_mode_written_timestamp_seconds > 900
          or (gpu_mode_unanswered_hooks_total unless gpu_mode_written_timestamp_seconds)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "prologd on {{ $labels.instance }} has stopped writing its metrics."

      - alert: GpuModeCannotReadGpu
        expr: gpu_mode_gpu_unreadable == 1 unless on (instance) gpu_mode_driver_failed == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "/dev/nvidia{{ $labels.minor }} on {{ $labels.instance }} cannot be read."

      - alert: GpuModeDriverFails
        expr: gpu_mode_driver_failed == 1
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "NVML does not start on {{ $labels.instance }}."

      # These causes lie with the node. The others lie with the job.
      - alert: GpuModeNodeRefusesJobs
        expr: >-
          increase(gpu_mode_refusals_total{cause=~"not_supported|forgotten|uncertain|prolog_skipped|rule_unknown|mps|internal"}[1h]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps refusing jobs: {{ $labels.cause }}. Run gpu-mode doctor there."

      - alert: GpuModeDrift
        expr: increase(gpu_mode_drifts_total[1h]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "Something else keeps setting compute modes on {{ $labels.instance }}."

      - alert: GpuModeReloadFailed
        expr: gpu_mode_config_reload_failed == 1
        labels:
          severity: warning
        annotations:
          summary: "prologd on {{ $labels.instance }} has kept its old configuration. Run gpu-mode check-config there."

      # Leave this out if your nodes are meant to differ.
      - alert: GpuModeConfigurationsDiffer
        expr: count by (job) (count by (job, sha256) (gpu_mode_config_info)) > 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "The nodes have {{ $value }} different configurations loaded."
