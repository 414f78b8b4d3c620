groups:
  - name: fraudstream
    rules:
      - alert: FraudstreamNoWorker
        expr: absent(fraudstream_healthy{role=~"aggregator.*"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No aggregator can work, so payments get no decisions.
          description: Read a worker's /health, which names the cause, and run `fraudstream doctor`.
      - alert: FraudstreamRoleUnhealthy
        expr: fraudstream_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} on {{ $labels.instance }} cannot work.
          description: Its /health names the cause.
      - alert: FraudstreamNoModel
        expr: sum(fraudstream_waiting_partitions) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Payments wait for a first model.
          description: Run `fraudstream train FILE --promote`.
      # In seconds of work, so that one limit suits any traffic. Commit markers keep a small lag that never goes.
      - alert: FraudstreamFallingBehind
        expr: >-
          sum by (role) (fraudstream_lag_records) > 100
          and sum by (role) (fraudstream_lag_records) > 30 * sum by (role) (rate(fraudstream_records_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.role }} is more than 30 seconds of work behind.
          description: Add workers, up to one for each partition.
      - alert: FraudstreamNoDecisions
        expr: sum(rate(fraudstream_decisions_total[15m])) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No payment has been decided for 20 minutes.
          description: If `fraudstream status` shows no lag, the bank's feed has stopped.
      - alert: FraudstreamDeadLetters
        expr: sum(rate(fraudstream_dead_letters_total[10m])) > 0.01 * sum(rate(fraudstream_decisions_total[10m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More than one record in a hundred is refused.
          description: "`fraudstream dead-letters list` shows the causes."
      - alert: FraudstreamRestarting
        expr: increase(fraudstream_restarts_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.role }} on {{ $labels.instance }} keeps going back to its last commit.
          description: Its log says which server failed.
      - alert: FraudstreamSplitCards
        expr: max(fraudstream_split_cards) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Some cards arrive on two partitions, so their history is split.
          description: Key the topic by card with one partitioner, or set rekey_from.
      - alert: FraudstreamEntityWindowsShort
        expr: max(fraudstream_entity_windows_short) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The entity windows do not fit in memory, so their values are too low.
          description: Raise worker.entity_megabytes, or use shorter windows.
      - alert: FraudstreamNoRetrainer
        expr: absent(fraudstream_leading == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No retrainer is at work, so the model and merchant risk grow stale.
          description: Decisions go on. Start `fraudstream run retrainer` before the features topic's retention passes.
      - alert: FraudstreamDaysNotClosing
        expr: abs(time() - fraudstream_closed_until_seconds) > 86400 and fraudstream_leading == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The retrainer's last closed day is over 24 hours from now, so drift and merchant risk are stale.
          description: Check the payments' event_time, the retrainer's lag in `fraudstream status`, and its clock.
      - alert: FraudstreamDayCloseFailed
        expr: increase(fraudstream_day_close_errors_total[1d]) > 0
        labels: {severity: warning}
        annotations:
          summary: A step of the retrainer's daily work, such as a training, has failed. The rest went on.
          description: Its log and `fraudstream status` name the step and the cause.
      - alert: FraudstreamBudgetOverrun
        expr: fraudstream_budget_overrun == 1 and fraudstream_leading == 1
        labels: {severity: warning}
        annotations:
          summary: The model's alerts overrun the budget.
          description: An attack may be under way, as no likely fraud is allowed. `fraudstream status` has the counts.
      - alert: FraudstreamDrift
        expr: fraudstream_drift_alarm == 1 and fraudstream_leading == 1
        labels: {severity: info}
        annotations:
          summary: The latest drift report is an alarm.
          description: The console's Health page has the diagnosis and the response.
