# Example Prometheus rules. Set the spans to suit your traffic and learner.schedule.
groups:
  - name: pawl
    rules:
      - alert: PawlFeedbackStopped
        expr: |
          time() - max by (agent) (pawl_last_feedback_timestamp_seconds) > 86400
          and sum by (agent) (increase(pawl_interactions_total[1d])) > 100
        for: 15m
        annotations:
          summary: "{{ $labels.agent }} has traffic, and has had no feedback for a day."

      - alert: PawlLearningStopped
        expr: |
          min by (agent) (min_over_time(pawl_backlog[6h])) > 0
          and time() - max by (agent) (pawl_last_run_timestamp_seconds{status="done"}) > 21600
          and max by (agent) (pawl_learning_paused) == 0
        for: 1h
        annotations:
          summary: "{{ $labels.agent }} has ratings waiting, and no version for six hours. `pawl status` says why."

      - alert: PawlFeedbackSkipped
        expr: max by (agent) (pawl_unlearned_share) >= 0.25
        for: 1h
        annotations:
          summary: "A quarter or more of the feedback on {{ $labels.agent }} is not learned from. `pawl status` says why."

      - alert: PawlModelUnreadable
        expr: max by (agent) (pawl_model_unreadable) == 1
        annotations:
          summary: "The model of {{ $labels.agent }} is served, and not trained. `pawl status` says why."

      - alert: PawlNoLearner
        expr: max by (agent) (pawl_learners) == 0
        for: 15m
        annotations:
          summary: "No learner is running for {{ $labels.agent }}."

      - alert: PawlRunsFailing
        expr: max by (agent) (increase(pawl_runs_total{status="failed"}[1h])) >= 2
        annotations:
          summary: "Runs of {{ $labels.agent }} keep failing. `pawl status` has the last reason."

      - alert: PawlRepliesFailing
        expr: |
          sum by (agent) (rate(pawl_interactions_total{status="failed"}[5m]))
          / sum by (agent) (rate(pawl_interactions_total[5m])) > 0.05
        for: 5m
        annotations:
          summary: "Over 5% of the replies of {{ $labels.agent }} fail."

      - alert: PawlPartDown
        expr: pawl_store_up == 0 or pawl_engine_up == 0 or pawl_mcp_server_up == 0
        for: 2m
        annotations:
          summary: "The store, an engine or an MCP server is down. `pawl doctor` says why."
