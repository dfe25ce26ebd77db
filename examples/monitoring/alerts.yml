# Alert rules for the metrics of userlock's PrometheusListener. List this file under `rule_files`.
#
# A counter appears with its first event, which increase() does not see. So the rules for rare
# events also look for a series that did not exist ten minutes ago.
groups:
  - name: userlock
    rules:
      - alert: UserLockRedisDown
        expr: max by (server) (userlock_breaker_open) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.server }} does not answer, so requests are refused or run unlocked.

      - alert: UserLockUnavailable
        expr: sum(rate(userlock_events_total{kind="unavailable"}[2m])) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: >-
            Requests keep being refused because Redis is down.

      - alert: UserLockUnlockedWrite
        expr: |
          sum by (kind, label) (
            (userlock_events_total{kind=~"unlocked_write"}
              unless userlock_events_total{kind=~"unlocked_write"} offset 10m)
            or increase(userlock_events_total{kind=~"unlocked_write"}[10m])
          ) > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.label }} has written without a lock. Check how its user is found.

      - alert: UserLockRanUnprotected
        expr: |
          sum by (kind, label) (
            (userlock_events_total{kind=~"lost|failed_open"}
              unless userlock_events_total{kind=~"lost|failed_open"} offset 10m)
            or increase(userlock_events_total{kind=~"lost|failed_open"}[10m])
          ) > 0
        labels:
          severity: critical
        annotations:
          summary: >-
            {{ $labels.label }} has run without its lock ({{ $labels.kind }}). Check its effects
            outside the database.

      - alert: UserLockCommitRefused
        expr: |
          sum by (kind, label) (
            (userlock_events_total{kind=~"commit_refused"}
              unless userlock_events_total{kind=~"commit_refused"} offset 10m)
            or increase(userlock_events_total{kind=~"commit_refused"}[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            Two requests of one user overlapped, and a commit of {{ $labels.label }} was rolled
            back.

      - alert: UserLockAnswerLost
        expr: |
          sum by (kind, label) (
            (userlock_events_total{kind=~"answer_lost"}
              unless userlock_events_total{kind=~"answer_lost"} offset 10m)
            or increase(userlock_events_total{kind=~"answer_lost"}[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: >-
            A repeat of {{ $labels.label }} found that the first request had left no answer.

      - alert: UserLockKeyReused
        expr: sum by (label) (rate(userlock_events_total{kind="key_reused"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Clients of {{ $labels.label }} keep using one key for different requests.

      - alert: UserLockOftenBusy
        expr: |
          sum(rate(userlock_events_total{kind="busy"}[5m]))
          / sum(rate(userlock_events_total{kind=~"acquired|busy"}[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            More than 5% of requests are refused because their user is busy.

      - alert: UserLockSlowHandler
        expr: |
          histogram_quantile(0.99, sum by (le, label) (rate(userlock_hold_seconds_bucket[5m]))) > 5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ $labels.label }} holds its user for nearly as long as other requests wait by default.
