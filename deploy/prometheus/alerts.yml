# Add this file to rule_files in prometheus.yml. The thresholds are starting points.
groups:
  - name: tagway
    rules:
      - alert: TagwayNotReady
        expr: tagway_ready == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has not loaded its routes, or is stuck shutting down"
          description: Run `tagway status` and `tagway problems`.

      - alert: TagwayPoolEmpty
        expr: >-
          tagway_pool_share_ratio > 0
          and ignoring (state) tagway_instances{state="serving"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }}/{{ $labels.pool }} has a share of the traffic and no serving instance"
          description: "`tagway pools {{ $labels.service }}` says why each instance is out."

      - alert: TagwayServiceFailing
        expr: max by (job, service) (tagway_problems_by_service{kind="service-failing"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A large share of the requests to {{ $labels.service }} fail"
          description: "`tagway problems` gives the cause, and `tagway top {{ $labels.service }}` shows each instance."

      - alert: TagwayServiceDown
        expr: max by (job, service) (tagway_problems_by_service{kind="service-down"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A route of {{ $labels.service }} has no healthy instance"
          description: "`tagway problems` names the failing check and its output."

      - alert: TagwayServiceGone
        expr: max by (job, service) (tagway_problems_by_service{kind="service-gone"}) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }} has left the catalog, and requests for it still come"
          description: "`tagway history {{ $labels.service }}` says when it left."

      - alert: TagwayErrorsHigh
        expr: >-
          sum by (service, pool) (rate(tagway_requests_total{service!="", code=~"5.."}[5m]))
          / sum by (service, pool) (rate(tagway_requests_total[5m])) > 0.05
          and sum by (service, pool) (rate(tagway_requests_total[5m])) > 0.1
          unless sum by (service, pool) (rate(tagway_errors_total{cause="maintenance"}[5m])) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.service }}/{{ $labels.pool }} answers {{ $value | humanizePercentage }} of requests with 5xx"
          description: "If a deploy is the cause, run `tagway rollback {{ $labels.service }}`."

      - alert: TagwayLatencyHigh
        expr: >-
          histogram_quantile(0.99, sum by (service, pool, le)
          (rate(tagway_request_duration_seconds_bucket{service!=""}[5m]))) > 2.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }}/{{ $labels.pool }} takes {{ $value | humanizeDuration }} at p99 to begin its answer"
          description: The access log names the instance of each slow request.

      - alert: TagwayInstancesEjected
        expr: sum by (service, pool) (increase(tagway_ejections_total[10m])) > 5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Instances of {{ $labels.service }}/{{ $labels.pool }} keep being ejected"
          description: They pass their health checks and fail real requests. The log names them.

      - alert: TagwaySourceDown
        expr: tagway_source_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read {{ $labels.source }}"
          description: It serves the routes that it last saw, and does not follow deploys. Run `tagway problems`.

      - alert: TagwaySourceLagging
        expr: tagway_problems_by_kind{kind="source-lagging"} > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} learns of changes late"
          description: A deploy may lose requests. `tagway problems` says which watch lags.

      # The kinds that are left out have alerts of their own.
      - alert: TagwayProblems
        expr: >-
          max by (job, kind)
          (tagway_problems_by_kind{kind!~"service-(failing|down|gone)|source-lagging"}) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "tagway lists {{ $value }} problems of the kind {{ $labels.kind }}"
          description: Run `tagway problems`.

      - alert: TagwayCertificateExpiring
        expr: min by (name) (tagway_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: "The certificate {{ $labels.name }} expires in {{ $value | humanizeDuration }}"
          description: Renew it. If it comes from ACME, `tagway problems` says why renewal fails.

      # A rollout stays failed until the next one begins, so the alert ends after an hour.
      - alert: TagwayRolloutFailed
        expr: max by (service) (tagway_rollout_phase{phase="failed"} and ignoring (phase) tagway_rollout_elapsed_seconds < 3600)
        labels: { severity: warning }
        annotations:
          summary: "The rollout of {{ $labels.service }} has failed"
          description: Its candidate gets no more traffic. `tagway rollout status` gives the reason.

      - alert: TagwayAtConnectionLimit
        expr: rate(tagway_connections_refused_total{reason="connections"}[5m]) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} turns clients away at its limit on connections"
          description: Raise the limit, or add a replica.

      - alert: TagwayFileDescriptorsLow
        expr: tagway_process_open_fds / tagway_process_max_fds > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its file descriptors"
          description: Raise its hard limit on open files.

      - alert: TagwayAccessLogLosesLines
        expr: rate(tagway_access_log_dropped_lines_total[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} drops lines of its access log"
          description: Its disk is full or slow, or nothing reads its pipe. Requests are not affected.
