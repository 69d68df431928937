# For `promtool test rules`: each alert of docs/alerts.yml is silent at one time and fires at a later one.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'gpu_mode_faults_total{instance="n1",cause="gpu_lost"}', values: '0x9 1x40'}
    alert_rule_test:
      - {alertname: GpuModeNodeFault, eval_time: 9m, exp_alerts: []}
      - alertname: GpuModeNodeFault
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, cause: gpu_lost}
            exp_annotations: {summary: "n1 had a node fault: gpu_lost. Run gpu-mode doctor there."}

  - interval: 1m
    input_series:
      - {series: 'gpu_mode_unanswered_hooks_total{instance="n1"}', values: '0x9 1x40'}
    alert_rule_test:
      - {alertname: GpuModeDaemonDoesNotAnswer, eval_time: 9m, exp_alerts: []}
      - alertname: GpuModeDaemonDoesNotAnswer
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1}
            exp_annotations: {summary: "prologd on n1 did not answer a job, so the node may be drained."}

  - interval: 1m
    input_series:
      - {series: 'gpu_mode_written_timestamp_seconds{instance="n1"}', values: '0x40'}
      - {series: 'gpu_mode_written_timestamp_seconds{instance="n2"}', values: '0+60x40'}
      - {series: 'gpu_mode_unanswered_hooks_total{instance="n2"}', values: '0x40'}
    alert_rule_test:
      - {alertname: GpuModeMetricsAreStale, eval_time: 15m, exp_alerts: []}
      - alertname: GpuModeMetricsAreStale
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: "prologd on n1 has stopped writing its metrics."}

  - interval: 1m
    input_series:
      - {series: 'gpu_mode_unanswered_hooks_total{instance="n1"}', values: '1x40'}
    alert_rule_test:
      - {alertname: GpuModeMetricsAreStale, eval_time: 1m, exp_alerts: []}
      - alertname: GpuModeMetricsAreStale
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: "prologd on n1 has stopped writing its metrics."}

  - interval: 1m
    input_series:
      - {series: 'gpu_mode_gpu_unreadable{instance="n1",minor="1"}', values: '1x40'}
      - {series: 'gpu_mode_gpu_unreadable{instance="n2",minor="1"}', values: '1x40'}
      - {series: 'gpu_mode_driver_failed{instance="n2"}', values: '1x40'}
    alert_rule_test:
      - {alertname: GpuModeCannotReadGpu, eval_time: 5m, exp_alerts: []}
      - alertname: GpuModeCannotReadGpu
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, minor: "1"}
            exp_annotations: {summary: "/dev/nvidia1 on n1 cannot be read."}

  - interval: 1m
    input_series:
      - {series: 'gpu_mode_driver_failed{instance="n1"}', values: '1x40'}
    alert_rule_test:
      - {alertname: GpuModeDriverFails, eval_time: 5m, exp_alerts: []}
      - alertname: GpuModeDriverFails
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1}
            exp_annotations: {summary: "NVML does not start on n1."}

  - interval: 1m
    input_series:
      - {series: 'gpu_mode_refusals_total{instance="n1",cause="forgotten"}', values: '0x9 1x9 3x20'}
      - {series: 'gpu_mode_refusals_total{instance="n1",cause="policy"}', values: '0+5x40'}
    alert_rule_test:
      - {alertname: GpuModeNodeRefusesJobs, eval_time: 15m, exp_alerts: []}
      - alertname: GpuModeNodeRefusesJobs
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, cause: forgotten}
            exp_annotations: {summary: "n1 keeps refusing jobs: forgotten. Run gpu-mode doctor there."}

  - interval: 1m
    input_series:
      - {series: 'gpu_mode_drifts_total{instance="n1"}', values: '0x9 1x9 3x20'}
    alert_rule_test:
      - {alertname: GpuModeDrift, eval_time: 15m, exp_alerts: []}
      - alertname: GpuModeDrift
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: "Something else keeps setting compute modes on n1."}

  - interval: 1m
    input_series:
      - {series: 'gpu_mode_config_reload_failed{instance="n1"}', values: '0x9 1x9'}
    alert_rule_test:
      - {alertname: GpuModeReloadFailed, eval_time: 5m, exp_alerts: []}
      - alertname: GpuModeReloadFailed
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations: {summary: "prologd on n1 has kept its old configuration. Run gpu-mode check-config there."}

  - interval: 1m
    input_series:
      - {series: 'gpu_mode_config_info{job="a",instance="n1",sha256="1"}', values: '1x40'}
      - {series: 'gpu_mode_config_info{job="a",instance="n2",sha256="2"}', values: '1x40'}
      - {series: 'gpu_mode_config_info{job="b",instance="n3",sha256="1"}', values: '1x40'}
      - {series: 'gpu_mode_config_info{job="b",instance="n4",sha256="1"}', values: '1x40'}
    alert_rule_test:
      - {alertname: GpuModeConfigurationsDiffer, eval_time: 20m, exp_alerts: []}
      - alertname: GpuModeConfigurationsDiffer
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, job: a}
            exp_annotations: {summary: "The nodes have 2 different configurations loaded."}
