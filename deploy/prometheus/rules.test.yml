# promtool test rules rules.test.yml
# A sample a minute. The first case is a healthy server with passing hiccups, where nothing may ever fire.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: hiccups
    interval: 1m
    input_series:
      - { series: 'up{job="spanwatch", instance="a"}', values: 1x10 0 1x300 }
      - { series: 'process_start_time_seconds{job="spanwatch", instance="a"}', values: 1x10 700x300 }
      - { series: 'spanwatch_ready{instance="a"}', values: 1x10 0 0 1x300 }
      - { series: 'spanwatch_lag_seconds{instance="a"}', values: 0x10 60 20 0x300 }
      - { series: 'spanwatch_spans_total{instance="a"}', values: 0+1000x10 0+1000x300 }
      - { series: 'spanwatch_requests_total{instance="a", outcome="ok"}', values: 0+100x310 }
      - { series: 'spanwatch_requests_total{instance="a", outcome="overloaded"}', values: 0x10 50x300 }
      - { series: 'spanwatch_dead_letters_total{source="http"}', values: 0x10 3x300 }
      - { series: 'spanwatch_checkpoint_seconds_bucket{instance="a", le="5"}', values: 0+200x310 }
      - { series: 'spanwatch_checkpoint_seconds_bucket{instance="a", le="30"}', values: 0+201x310 }
      - { series: 'spanwatch_checkpoint_seconds_bucket{instance="a", le="+Inf"}', values: 0+201x310 }
      - { series: 'spanwatch_limit_hits_total{limit="names"}', values: 0x310 }
      - { series: 'spanwatch_detector_faults_total{detector="loop", kind="error"}', values: 0x10 1x300 }
      - { series: 'spanwatch_detector_switched_off{detector="loop"}', values: 0x310 }
      - { series: 'spanwatch_settings_reloads_total{instance="a", outcome="ok"}', values: 0x10 1x300 }
      - { series: 'spanwatch_outbox_oldest_seconds{destination="slack"}', values: 0x10 60 120 0x300 }
      - { series: 'spanwatch_deliveries_total{destination="slack", outcome="retried"}', values: 0x10 5x300 }
      - { series: 'spanwatch_deliveries_total{destination="slack", outcome="failed"}', values: 0x310 }
      - { series: spanwatch_fuses_blown, values: 0x310 }
      - { series: spanwatch_kills_paused, values: 0x10 1x60 0x240 }
    promql_expr_test:
      - { expr: 'count_over_time(ALERTS{alertstate="firing"}[5h])', eval_time: 5h, exp_samples: [] }

  - name: a small fleet goes quiet at night
    interval: 1m
    input_series:
      - { series: spanwatch_spans_total, values: 0+10x30 300x60 }
    alert_rule_test:
      - { alertname: SpanwatchNoSpans, eval_time: 61m, exp_alerts: [] }

  - name: steady traffic stops
    interval: 1m
    input_series:
      - { series: spanwatch_spans_total, values: 0+1000x30 30000x60 }
    alert_rule_test:
      - { alertname: SpanwatchNoSpans, eval_time: 50m, exp_alerts: [] }
      - alertname: SpanwatchNoSpans
        eval_time: 61m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations: { summary: "Steady traffic has stopped: no span has come for 30 minutes." }

  - name: one worker of two goes down, and then the other
    interval: 1m
    input_series:
      - { series: 'up{job="spanwatch", instance="a"}', values: 0x30 }
      - { series: 'up{job="spanwatch", instance="b"}', values: 1x10 0x20 }
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples: [{ labels: '{alertname="SpanwatchWorkerDown"}', value: 1 }]
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="SpanwatchWorkerDown"}', value: 2 }
          - { labels: '{alertname="SpanwatchAbsent"}', value: 1 }

  - name: every lasting fault fires, and then ends
    interval: 1m
    input_series:
      - { series: 'up{job="spanwatch", instance="a"}', values: 1x400 }
      - { series: 'process_start_time_seconds{job="spanwatch", instance="a"}', values: 0+60x250 15000x150 }
      - { series: 'spanwatch_ready{instance="a"}', values: 0x250 1x150 }
      - { series: 'spanwatch_lag_seconds{instance="a"}', values: 90x250 0x150 }
      - { series: 'spanwatch_requests_total{instance="a", outcome="ok"}', values: 0+90x400 }
      - { series: 'spanwatch_requests_total{instance="a", outcome="overloaded"}', values: 0+10x250 2500x150 }
      - { series: 'spanwatch_dead_letters_total{source="kafka"}', values: 0+1x250 250x150 }
      - { series: 'spanwatch_checkpoint_seconds_bucket{instance="a", le="5"}', values: 0x250 0+200x150 }
      - { series: 'spanwatch_checkpoint_seconds_bucket{instance="a", le="30"}', values: 0+6x250 1500+200x150 }
      - { series: 'spanwatch_checkpoint_seconds_bucket{instance="a", le="+Inf"}', values: 0+6x250 1500+200x150 }
      - { series: 'spanwatch_limit_hits_total{limit="open_runs"}', values: 0x245 1x150 }
      - { series: 'spanwatch_alert_limits_total{limit="incidents"}', values: _x245 1x150 }
      - { series: 'spanwatch_detector_faults_total{detector="mine", kind="error"}', values: 0+1x250 250x150 }
      - { series: 'spanwatch_detector_switched_off{detector="mine"}', values: 1x250 0x150 }
      - { series: 'spanwatch_settings_reloads_total{instance="a", outcome="failed"}', values: 0x245 1x150 }
      - { series: 'spanwatch_outbox_oldest_seconds{destination="slack"}', values: 0+60x250 0x150 }
      - { series: 'spanwatch_deliveries_total{destination="slack", outcome="failed"}', values: 0x245 1x150 }
      - { series: spanwatch_fuses_blown, values: 1x250 0x150 }
      - { series: spanwatch_kills_paused, values: 1x250 0x150 }
      - { series: 'spanwatch_history_evicted_total{tier="steps"}', values: 0+100x250 25000x150 }
    promql_expr_test:
      - expr: *firing
        eval_time: 250m
        exp_samples:
          - { labels: '{alertname="SpanwatchNotReady"}', value: 1 }
          - { labels: '{alertname="SpanwatchRestarting"}', value: 1 }
          - { labels: '{alertname="SpanwatchFallingBehind"}', value: 1 }
          - { labels: '{alertname="SpanwatchRefusingSpans"}', value: 1 }
          - { labels: '{alertname="SpanwatchDeadLetters"}', value: 1 }
          - { labels: '{alertname="SpanwatchSlowCheckpoints"}', value: 1 }
          - { labels: '{alertname="SpanwatchLimitReached"}', value: 1 }
          - { labels: '{alertname="SpanwatchAlertLimitReached"}', value: 1 }
          - { labels: '{alertname="SpanwatchDetectorFailing"}', value: 1 }
          - { labels: '{alertname="SpanwatchDetectorOff"}', value: 1 }
          - { labels: '{alertname="SpanwatchSettingsRefused"}', value: 1 }
          - { labels: '{alertname="SpanwatchAlertsStuck"}', value: 1 }
          - { labels: '{alertname="SpanwatchAlertsFailed"}', value: 1 }
          - { labels: '{alertname="SpanwatchFuseBlown"}', value: 1 }
          - { labels: '{alertname="SpanwatchKillsPaused"}', value: 1 }
          - { labels: '{alertname="SpanwatchHistoryFull"}', value: 1 }
      - { expr: *firing, eval_time: 330m, exp_samples: [] }
    alert_rule_test:
      - alertname: SpanwatchRefusingSpans
        eval_time: 250m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a turns away 10% of requests. Senders that give up lose spans." }
      - alertname: SpanwatchFallingBehind
        eval_time: 250m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a is 1m 30s behind, so kills come late. Add workers." }
