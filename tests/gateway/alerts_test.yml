# For `promtool test rules`. Its clock starts at 0.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - { series: 'pawl_interactions_total{agent="ignored",status="completed"}', values: 0+5x320 }
      - { series: 'pawl_last_feedback_timestamp_seconds{agent="ignored"}', values: 0x320 }
      - { series: 'pawl_interactions_total{agent="rated",status="completed"}', values: 0+5x320 }
      - { series: 'pawl_last_feedback_timestamp_seconds{agent="rated"}', values: 0+300x320 }
      - { series: 'pawl_interactions_total{agent="unused",status="completed"}', values: 7x320 }
      - { series: 'pawl_last_feedback_timestamp_seconds{agent="unused"}', values: 0x320 }
      - { series: 'pawl_backlog{agent="stuck"}', values: 9x320 }
      - { series: 'pawl_last_run_timestamp_seconds{agent="stuck",status="done"}', values: 0x320 }
      - { series: 'pawl_learning_paused{agent="stuck"}', values: 0x320 }
      - { series: 'pawl_backlog{agent="paused"}', values: 9x320 }
      - { series: 'pawl_last_run_timestamp_seconds{agent="paused",status="done"}', values: 0x320 }
      - { series: 'pawl_learning_paused{agent="paused"}', values: 1x320 }
      - { series: 'pawl_backlog{agent="busy"}', values: 9x320 }
      - { series: 'pawl_last_run_timestamp_seconds{agent="busy",status="done"}', values: 0+300x320 }
      - { series: 'pawl_learning_paused{agent="busy"}', values: 0x320 }
      - { series: 'pawl_model_unreadable{agent="stuck"}', values: 1x320 }
      - { series: 'pawl_model_unreadable{agent="busy"}', values: 0x320 }
    alert_rule_test:
      - eval_time: 5m
        alertname: PawlModelUnreadable
        exp_alerts:
          - exp_labels: { agent: stuck }
            exp_annotations: { summary: "The model of stuck is served, and not trained. `pawl status` says why." }
      - { eval_time: 23h, alertname: PawlFeedbackStopped, exp_alerts: [] }
      - eval_time: 25h
        alertname: PawlFeedbackStopped
        exp_alerts:
          - exp_labels: { agent: ignored }
            exp_annotations: { summary: "ignored has traffic, and has had no feedback for a day." }
      - eval_time: 8h
        alertname: PawlLearningStopped
        exp_alerts:
          - exp_labels: { agent: stuck }
            exp_annotations:
              summary: "stuck has ratings waiting, and no version for six hours. `pawl status` says why."
