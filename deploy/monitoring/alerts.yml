# Prometheus rules. docs/operations.md says what to do about each. `promtool test rules alerts_test.yml` tests them.
groups:
  - name: fairlane
    rules:
      - alert: FairlaneDown
        expr: up{job="fairlane"} == 0 or absent(up{job="fairlane"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.instance \"Every server\" }} is down, or cannot be scraped"

      - alert: FairlaneNotReady
        expr: fairlane:ready == 0
        for: 2m  # longer than a graceful shutdown
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is not ready; its log says why"

      - alert: FairlaneStoreDown
        expr: avg_over_time(fairlane:store_writable[1m]) < 0.8
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its store"

      # Every replica reports the same Redis. Rewriting its append-only file can take as much memory again.
      - alert: FairlaneRedisFilling
        expr: |
          max by (job) (fairlane:redis_memory_used_bytes / fairlane:redis_memory_max_bytes) > 0.5
          or max by (job) (
            predict_linear(fairlane:redis_memory_used_bytes[6h], 7 * 86400) / fairlane:redis_memory_max_bytes
            and fairlane:redis_memory_used_bytes > 0.05 * fairlane:redis_memory_max_bytes
          ) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Redis is half full, or will be full within a week; move its usage records with --ledger-url"

      # For a Redis that hides its memory, or whose container has less than its machine.
      - alert: FairlaneLedgerInMemory
        expr: max by (job) (fairlane:ledger_redis_records unless fairlane:ledger_max_backlog_records) > 500000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Redis holds over 500,000 usage records, and keeps each for ever; move them with --ledger-url"

      - alert: FairlaneLedgerDatabaseDown
        expr: avg_over_time(fairlane:ledger_database_up[2m]) < 0.5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot use the database at --ledger-url; its log says why"

      - alert: FairlaneLedgerBacklog
        expr: max by (job) (fairlane:ledger_backlog_records / fairlane:ledger_max_backlog_records) > 0.25
        labels: {severity: critical}
        annotations:
          summary: "Usage records waiting for PostgreSQL fill over 25% of --ledger-max-backlog, at which serving stops"

      - alert: FairlaneTaskFailing
        expr: increase(fairlane:task_failures_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The task {{ $labels.task }} of {{ $labels.instance }} failed, and was restarted"

      - alert: FairlaneEngineDown
        expr: fairlane:engine_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The step loop of {{ $labels.instance }} is stuck or has stopped"

      - alert: FairlaneQueueGrowing
        expr: fairlane:num_requests_waiting > 10 and deriv(fairlane:num_requests_waiting[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The queue of {{ $labels.instance }} keeps growing"

      - alert: FairlanePoolFull
        expr: avg_over_time(fairlane:kv_cache_usage_perc[5m]) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.instance }} is over 90% in use"

      - alert: FairlanePreemptionStorm
        expr: |
          sum by (instance) (rate(fairlane:num_preemptions_total[5m])) > 0.05
          and sum by (instance) (rate(fairlane:num_preemptions_total[5m]))
            > 0.1 * sum by (instance) (rate(fairlane:requests_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} preempts more than once in ten requests"

      # Queue times count the tenant's live requests. requests_total has its batch lines too.
      - alert: FairlaneTenantPreempted
        expr: |
          sum by (tenant) (increase(fairlane:tenant_preemptions_total[5m])) > 5
          and sum by (tenant) (rate(fairlane:tenant_preemptions_total[5m]))
            > 0.1 * sum by (tenant) (rate(fairlane:request_queue_time_seconds_count[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The tenant {{ $labels.tenant }} is preempted more than once in ten requests"

      - record: tenant:fairlane_prefix_cache_hit_share:rate10m
        expr: |
          sum by (tenant) (rate(fairlane:prefix_cache_hits_total[10m]))
          / (sum by (tenant) (rate(fairlane:prefix_cache_queries_total[10m])) > 10)
      - alert: FairlaneHitRateCollapsed
        expr: |
          tenant:fairlane_prefix_cache_hit_share:rate10m
            < 0.5 * (avg_over_time(tenant:fairlane_prefix_cache_hit_share:rate10m[6h] offset 30m) > 0.2)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cache hit rate of {{ $labels.tenant }} has halved; see `fairlane tenants prefixes`"

      - record: instance:fairlane_prefix_cache_hit_share:rate10m
        expr: |
          sum by (instance) (rate(fairlane:prefix_cache_hits_total[10m]))
          / (sum by (instance) (rate(fairlane:prefix_cache_queries_total[10m])) > 10)
      - alert: FairlaneHitRateFalling
        expr: |
          instance:fairlane_prefix_cache_hit_share:rate10m
            < 0.75 * (avg_over_time(instance:fairlane_prefix_cache_hit_share:rate10m[6h] offset 30m) > 0.2)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The cache hit rate of {{ $labels.instance }} has fallen by over a quarter"

      - record: instance:fairlane_draft_acceptance:rate10m
        expr: |
          sum by (instance) (rate(fairlane:spec_decode_num_accepted_tokens_total[10m]))
          / (sum by (instance) (rate(fairlane:spec_decode_num_draft_tokens_total[10m])) > 1)
      - alert: FairlaneAcceptanceFalling
        expr: |
          instance:fairlane_draft_acceptance:rate10m
            < 0.6 * avg_over_time(instance:fairlane_draft_acceptance:rate10m[6h] offset 30m)
        for: 10m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} accepts far fewer draft tokens than it did"

      # These wait for longer than their window, so one slow request sets off neither.
      - alert: FairlaneFirstTokenSlow
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (rate(fairlane:time_to_first_token_seconds_bucket[5m])))
            > max by (instance) (fairlane:slo_ttft_seconds)
          and sum by (instance) (increase(fairlane:time_to_first_token_seconds_count[5m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 time to first token of {{ $labels.instance }} is above --slo-ttft-ms"

      - alert: FairlaneOutputTokensSlow
        expr: |
          histogram_quantile(0.99, sum by (instance, le) (rate(fairlane:request_time_per_output_token_seconds_bucket[5m])))
            > max by (instance) (fairlane:slo_tpot_seconds)
          and sum by (instance) (increase(fairlane:request_time_per_output_token_seconds_count[5m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 time per output token of {{ $labels.instance }} is above --slo-tpot-ms"

      - alert: FairlaneSloMissed
        expr: |
          sum by (tenant) (rate(fairlane:request_slo_missed_total[10m]))
            > 0.05 * sum by (tenant) (rate(fairlane:request_slo_missed_total[10m]) + rate(fairlane:request_goodput_total[10m]))
          and sum by (tenant) (increase(fairlane:request_slo_missed_total[10m])) > 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 5% of the requests of {{ $labels.tenant }} miss the SLO"

      # A setting that roles may differ in has the label `role`. It waits for a rolling restart to end.
      - alert: FairlaneSettingsDiffer
        expr: count by (job, role, setting) (group by (job, role, setting, value) (fairlane:setting_info)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Replicas differ in {{ $labels.setting }}; fairlane:setting_info has the value of each"
