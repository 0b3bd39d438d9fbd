# Alerts about spanwatch itself. They expect the job to be named "spanwatch".
groups:
  - name: spanwatch
    rules:
      - alert: SpanwatchAbsent
        expr: absent(up{job="spanwatch"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "No spanwatch server answers, so no agent is watched or stopped."

      - alert: SpanwatchWorkerDown
        expr: up{job="spanwatch"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. It is down, or refuses the reader token."

      - alert: SpanwatchNotReady
        expr: spanwatch_ready == 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses spans. Its /readyz gives the cause."

      - alert: SpanwatchRestarting
        expr: changes(process_start_time_seconds{job="spanwatch"}[30m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps restarting. The end of its log gives the cause."

      - alert: SpanwatchFallingBehind
        expr: spanwatch_lag_seconds > 10
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is {{ $value | humanizeDuration }} behind, so kills come late. Add workers."

      - alert: SpanwatchNoSpans
        expr: |
          sum(rate(spanwatch_spans_total[30m])) == 0
          and sum(increase(spanwatch_spans_total[30m] offset 30m)) > 1000
        labels: { severity: warning }
        annotations:
          summary: "Steady traffic has stopped: no span has come for 30 minutes."

      - alert: SpanwatchRefusingSpans
        expr: |
          sum by (instance) (rate(spanwatch_requests_total{outcome=~"overloaded|unavailable"}[5m]))
          / sum by (instance) (rate(spanwatch_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} turns away {{ $value | humanizePercentage }} of requests. Senders that give up lose spans."

      - alert: SpanwatchDeadLetters
        expr: sum by (source) (rate(spanwatch_dead_letters_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Input from {{ $labels.source }} keeps being set aside. `spanwatch dead-letters` lists it."

      - alert: SpanwatchSlowCheckpoints
        expr: histogram_quantile(0.9, sum by (instance, le) (rate(spanwatch_checkpoint_seconds_bucket[5m]))) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} takes over 5 s to save its state. Check its disk and the broker."

      - alert: SpanwatchLimitReached
        expr: sum by (limit) (increase(spanwatch_limit_hits_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: "The limit {{ $labels.limit }} was reached. docs/operate/limits.md has its remedy."

      - alert: SpanwatchAlertLimitReached
        # This counter appears with its first hit, which `increase` does not see.
        expr: |
          sum by (limit) (increase(spanwatch_alert_limits_total[15m])) > 0
          or sum by (limit) (spanwatch_alert_limits_total unless spanwatch_alert_limits_total offset 15m) > 0
        labels: { severity: warning }
        annotations:
          summary: "The alerts stage reached its limit on {{ $labels.limit }}. docs/operate/limits.md lists these limits."

      - alert: SpanwatchDetectorFailing
        expr: sum by (detector) (rate(spanwatch_detector_faults_total{kind="error"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The detector {{ $labels.detector }} keeps raising errors. The log names them."

      - alert: SpanwatchDetectorOff
        expr: max by (detector) (spanwatch_detector_switched_off) == 1
        labels: { severity: warning }
        annotations:
          summary: "The detector {{ $labels.detector }} was too slow or hung, and is switched off."

      - alert: SpanwatchSettingsRefused
        expr: increase(spanwatch_settings_reloads_total{outcome="failed"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused a change of its settings, and keeps the old ones."

      - alert: SpanwatchAlertsStuck
        expr: max by (destination) (spanwatch_outbox_oldest_seconds) > 600
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Alerts for {{ $labels.destination }} have waited {{ $value | humanizeDuration }}."

      - alert: SpanwatchAlertsFailed
        expr: sum by (destination) (increase(spanwatch_deliveries_total{outcome="failed"}[30m])) > 0
        labels: { severity: critical }
        annotations:
          summary: "Alerts for {{ $labels.destination }} have failed for good. See `spanwatch alerts failed`."

      - alert: SpanwatchFuseBlown
        expr: max(spanwatch_fuses_blown) > 0
        labels: { severity: warning }
        annotations:
          summary: "So many runs of an agent drew kills that its kills are withheld."

      - alert: SpanwatchKillsPaused
        expr: max(spanwatch_kills_paused) > 0
        for: 4h
        labels: { severity: warning }
        annotations:
          summary: "Kills have been paused for four hours."

      - alert: SpanwatchHistoryFull
        expr: sum by (tier) (increase(spanwatch_history_evicted_total[1h])) > 0
        labels: { severity: info }
        annotations:
          summary: "History drops {{ $labels.tier }} before their time. Raise history.max_megabytes."
