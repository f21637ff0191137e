# Each alert must fire for the series named "bad", and not for the one named "good".
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="fairlane", instance="bad"}', values: 1 1 0x5 stale}
      - {series: 'up{job="fairlane", instance="good"}', values: 1x7 stale}
    alert_rule_test:
      - alertname: FairlaneDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: fairlane, instance: bad}
            exp_annotations: {summary: "bad is down, or cannot be scraped"}
      - alertname: FairlaneDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical, job: fairlane}
            exp_annotations: {summary: "Every server is down, or cannot be scraped"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:ready{instance="bad"}', values: 1 1 0x5}
      - {series: 'fairlane:ready{instance="good"}', values: 1x3 0 0 1}
      - {series: 'fairlane:store_writable{instance="bad"}', values: 1 1 0x5}
      - {series: 'fairlane:store_writable{instance="good"}', values: 1x4 0 1}
      - {series: 'fairlane:task_failures_total{instance="bad", task="batches"}', values: 0 0 1x5}
      - {series: 'fairlane:task_failures_total{instance="good", task="batches"}', values: 0x7}
    alert_rule_test:
      - alertname: FairlaneNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: "bad is not ready; its log says why"}
      - alertname: FairlaneStoreDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: "bad cannot write to its store"}
      - alertname: FairlaneTaskFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, task: batches}
            exp_annotations: {summary: "The task batches of bad failed, and was restarted"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:engine_healthy{instance="bad"}', values: 1 1 0x5}
      - {series: 'fairlane:engine_healthy{instance="good"}', values: 1x7}
    alert_rule_test:
      - alertname: FairlaneEngineDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: "The step loop of bad is stuck or has stopped"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:num_requests_waiting{instance="bad"}', values: 0+5x15}
      - {series: 'fairlane:num_requests_waiting{instance="good"}', values: 100-5x15}
    alert_rule_test:
      - alertname: FairlaneQueueGrowing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "The queue of bad keeps growing"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:kv_cache_usage_perc{instance="bad"}', values: 0.97x15}
      - {series: 'fairlane:kv_cache_usage_perc{instance="good"}', values: 0.5x12 1 1 1}
    alert_rule_test:
      - alertname: FairlanePoolFull
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "The KV cache of bad is over 90% in use"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:num_preemptions_total{instance="bad"}', values: 0+30x15}
      - {series: 'fairlane:num_preemptions_total{instance="good"}', values: 0+30x15}
      - {series: 'fairlane:requests_total{instance="bad"}', values: 0+60x15}
      - {series: 'fairlane:requests_total{instance="good"}', values: 0+6000x15}
    alert_rule_test:
      - alertname: FairlanePreemptionStorm
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "bad preempts more than once in ten requests"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:prefix_cache_hits_total{tenant="bad"}', values: 0+8000x60 480500+500x30}
      - {series: 'fairlane:prefix_cache_hits_total{tenant="good"}', values: 0+500x90}
      - {series: 'fairlane:prefix_cache_queries_total{tenant="bad"}', values: 0+10000x90}
      - {series: 'fairlane:prefix_cache_queries_total{tenant="good"}', values: 0+10000x90}
    alert_rule_test:
      - alertname: FairlaneHitRateCollapsed
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: bad}
            exp_annotations: {summary: "The cache hit rate of bad has halved; see `fairlane tenants prefixes`"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:spec_decode_num_accepted_tokens_total{instance="bad"}', values: 0+700x60 42200+200x30}
      - {series: 'fairlane:spec_decode_num_accepted_tokens_total{instance="good"}', values: 0+200x90}
      - {series: 'fairlane:spec_decode_num_draft_tokens_total{instance="bad"}', values: 0+1000x90}
      - {series: 'fairlane:spec_decode_num_draft_tokens_total{instance="good"}', values: 0+1000x90}
    alert_rule_test:
      - alertname: FairlaneAcceptanceFalling
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: info, instance: bad}
            exp_annotations: {summary: "bad accepts far fewer draft tokens than it did"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:request_slo_missed_total{tenant="bad"}', values: 0+10x20}
      - {series: 'fairlane:request_slo_missed_total{tenant="good"}', values: 0+2x20}
      - {series: 'fairlane:request_goodput_total{tenant="bad"}', values: 0+90x20}
      - {series: 'fairlane:request_goodput_total{tenant="good"}', values: 0+98x20}
    alert_rule_test:
      - alertname: FairlaneSloMissed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, tenant: bad}
            exp_annotations: {summary: "Over 5% of the requests of bad miss the SLO"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:redis_memory_used_bytes{job="bad", instance="a"}', values: 600x30}
      - {series: 'fairlane:redis_memory_max_bytes{job="bad", instance="a"}', values: 1000x30}
      - {series: 'fairlane:redis_memory_used_bytes{job="growing", instance="a"}', values: 100+1x30}
      - {series: 'fairlane:redis_memory_max_bytes{job="growing", instance="a"}', values: 1000x30}
      - {series: 'fairlane:redis_memory_used_bytes{job="good", instance="a"}', values: 400x30}
      - {series: 'fairlane:redis_memory_max_bytes{job="good", instance="a"}', values: 1000x30}
      - {series: 'fairlane:redis_memory_used_bytes{job="new", instance="a"}', values: 1+1x30}
      - {series: 'fairlane:redis_memory_max_bytes{job="new", instance="a"}', values: 1000x30}
      - {series: 'fairlane:ledger_redis_records{job="bad", instance="a"}', values: 600000x30}
      - {series: 'fairlane:ledger_redis_records{job="good", instance="a"}', values: 400000x30}
      - {series: 'fairlane:ledger_redis_records{job="draining", instance="a"}', values: 600000x30}
      - {series: 'fairlane:ledger_max_backlog_records{job="draining", instance="a"}', values: 1000000x30}
    alert_rule_test:
      - alertname: FairlaneRedisFilling
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations: &filling
              summary: "Redis is half full, or will be full within a week; move its usage records with --ledger-url"
          - exp_labels: {severity: warning, job: growing}
            exp_annotations: *filling
      - alertname: FairlaneLedgerInMemory
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations:
              summary: "Redis holds over 500,000 usage records, and keeps each for ever; move them with --ledger-url"
  - interval: 1m
    input_series:
      - {series: 'fairlane:ledger_database_up{instance="bad"}', values: 1 1 0x5}
      - {series: 'fairlane:ledger_database_up{instance="good"}', values: 1x4 0 1}
      - {series: 'fairlane:ledger_backlog_records{job="bad"}', values: 0+60x6}
      - {series: 'fairlane:ledger_max_backlog_records{job="bad"}', values: 1000x6}
      - {series: 'fairlane:ledger_backlog_records{job="good"}', values: 100x6}
      - {series: 'fairlane:ledger_max_backlog_records{job="good"}', values: 1000x6}
    alert_rule_test:
      - alertname: FairlaneLedgerDatabaseDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "bad cannot use the database at --ledger-url; its log says why"}
      - alertname: FairlaneLedgerBacklog
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: bad}
            exp_annotations:
              summary: "Usage records waiting for PostgreSQL fill over 25% of --ledger-max-backlog, at which serving stops"
  # The same latency misses one SLO and meets another. Neither a few requests nor one slow moment count.
  - interval: 1m
    input_series:
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="bad", le="2.0"}', values: 0+97x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="bad", le="5.0"}', values: 0+100x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'fairlane:time_to_first_token_seconds_count{instance="bad"}', values: 0+100x20}
      - {series: 'fairlane:slo_ttft_seconds{instance="bad"}', values: 2.0x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="good", le="2.0"}', values: 0+199x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="good", le="5.0"}', values: 0+200x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="good", le="+Inf"}', values: 0+200x20}
      - {series: 'fairlane:time_to_first_token_seconds_count{instance="good"}', values: 0+200x20}
      - {series: 'fairlane:slo_ttft_seconds{instance="good"}', values: 2.0x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="lenient", le="2.0"}', values: 0+97x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="lenient", le="5.0"}', values: 0+100x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="lenient", le="+Inf"}', values: 0+100x20}
      - {series: 'fairlane:time_to_first_token_seconds_count{instance="lenient"}', values: 0+100x20}
      - {series: 'fairlane:slo_ttft_seconds{instance="lenient"}', values: 5.0x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="quiet", le="2.0"}', values: 0+1x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="quiet", le="5.0"}', values: 0+2x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="quiet", le="+Inf"}', values: 0+2x20}
      - {series: 'fairlane:time_to_first_token_seconds_count{instance="quiet"}', values: 0+2x20}
      - {series: 'fairlane:slo_ttft_seconds{instance="quiet"}', values: 2.0x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="blip", le="2.0"}', values: 0+10x10 105+10x9}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="blip", le="5.0"}', values: 0+10x20}
      - {series: 'fairlane:time_to_first_token_seconds_bucket{instance="blip", le="+Inf"}', values: 0+10x20}
      - {series: 'fairlane:time_to_first_token_seconds_count{instance="blip"}', values: 0+10x20}
      - {series: 'fairlane:slo_ttft_seconds{instance="blip"}', values: 2.0x20}
    alert_rule_test:
      - {alertname: FairlaneFirstTokenSlow, eval_time: 8m, exp_alerts: []}
      - alertname: FairlaneFirstTokenSlow
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "The p99 time to first token of bad is above --slo-ttft-ms"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:request_time_per_output_token_seconds_bucket{instance="bad", le="0.1"}', values: 0+97x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_bucket{instance="bad", le="0.15"}', values: 0+100x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_bucket{instance="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_count{instance="bad"}', values: 0+100x20}
      - {series: 'fairlane:slo_tpot_seconds{instance="bad"}', values: 0.1x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_bucket{instance="good", le="0.1"}', values: 0+199x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_bucket{instance="good", le="0.15"}', values: 0+200x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_bucket{instance="good", le="+Inf"}', values: 0+200x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_count{instance="good"}', values: 0+200x20}
      - {series: 'fairlane:slo_tpot_seconds{instance="good"}', values: 0.1x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_bucket{instance="quiet", le="0.1"}', values: 0+1x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_bucket{instance="quiet", le="0.15"}', values: 0+2x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_bucket{instance="quiet", le="+Inf"}', values: 0+2x20}
      - {series: 'fairlane:request_time_per_output_token_seconds_count{instance="quiet"}', values: 0+2x20}
      - {series: 'fairlane:slo_tpot_seconds{instance="quiet"}', values: 0.1x20}
    alert_rule_test:
      - {alertname: FairlaneOutputTokensSlow, eval_time: 8m, exp_alerts: []}
      - alertname: FairlaneOutputTokensSlow
        eval_time: 14m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "The p99 time per output token of bad is above --slo-tpot-ms"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:tenant_preemptions_total{tenant="bad"}', values: 0+3x20}
      - {series: 'fairlane:request_queue_time_seconds_count{tenant="bad"}', values: 0+10x20}
      - {series: 'fairlane:tenant_preemptions_total{tenant="good"}', values: 0+3x20}
      - {series: 'fairlane:request_queue_time_seconds_count{tenant="good"}', values: 0+1000x20}
      - {series: 'fairlane:tenant_preemptions_total{tenant="quiet"}', values: 0+0.5x20}
      - {series: 'fairlane:request_queue_time_seconds_count{tenant="quiet"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: FairlaneTenantPreempted, eval_time: 8m, exp_alerts: []}
      - alertname: FairlaneTenantPreempted
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, tenant: bad}
            exp_annotations: {summary: "The tenant bad is preempted more than once in ten requests"}
  - interval: 1m
    input_series:
      - {series: 'fairlane:prefix_cache_hits_total{instance="bad"}', values: 0+8000x60 485500+5500x30}
      - {series: 'fairlane:prefix_cache_queries_total{instance="bad"}', values: 0+10000x91}
      - {series: 'fairlane:prefix_cache_hits_total{instance="good"}', values: 0+8000x60 487000+7000x30}
      - {series: 'fairlane:prefix_cache_queries_total{instance="good"}', values: 0+10000x91}
      - {series: 'fairlane:prefix_cache_hits_total{instance="never"}', values: 0+1000x60 60100+100x30}
      - {series: 'fairlane:prefix_cache_queries_total{instance="never"}', values: 0+10000x91}
    alert_rule_test:
      - {alertname: FairlaneHitRateFalling, eval_time: 60m, exp_alerts: []}
      - alertname: FairlaneHitRateFalling
        eval_time: 90m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "The cache hit rate of bad has fallen by over a quarter"}
  # Another role may be sized differently, another job may differ in anything, and a change may reach a replica late.
  - interval: 1m
    input_series:
      - {series: 'fairlane:setting_info{job="a", instance="1", setting="bad", value="16"}', values: 1x20}
      - {series: 'fairlane:setting_info{job="a", instance="2", setting="bad", value="32"}', values: 1x20}
      - {series: 'fairlane:setting_info{job="a", instance="1", setting="good", value="16"}', values: 1x20}
      - {series: 'fairlane:setting_info{job="a", instance="2", setting="good", value="16"}', values: 1x20}
      - {series: 'fairlane:setting_info{job="b", instance="4", setting="good", value="32"}', values: 1x20}
      - {series: 'fairlane:setting_info{job="a", instance="1", setting="rows", value="64", role="decode"}', values: 1x20}
      - {series: 'fairlane:setting_info{job="a", instance="3", setting="rows", value="4", role="prefill"}', values: 1x20}
      - {series: 'fairlane:setting_info{job="a", instance="1", setting="late", value="2"}', values: 1x20}
      - {series: 'fairlane:setting_info{job="a", instance="2", setting="late", value="1"}', values: 1x9 stale}
      - {series: 'fairlane:setting_info{job="a", instance="2", setting="late", value="2"}', values: _x10 1x10}
    alert_rule_test:
      - {alertname: FairlaneSettingsDiffer, eval_time: 9m, exp_alerts: []}
      - alertname: FairlaneSettingsDiffer
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: a, setting: bad}
            exp_annotations: {summary: "Replicas differ in bad; fairlane:setting_info has the value of each"}
