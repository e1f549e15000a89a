# For `promtool test rules`. Each case lists every alert that fires, so a false alarm fails it too.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 1m

tests:
  - name: healthy, with passing troubles and a paused endpoint
    interval: 1m
    input_series:
      - {series: 'up{job="bootstrap-broker", instance="a"}', values: 1x9 0 1x80}
      - {series: 'broker_source_health{source="s", health="ok"}', values: 1x90}
      - {series: 'broker_source_health{source="s", health="failing"}', values: 0x9 1 1 0x80}
      - {series: 'broker_source_health{source="s", health="degraded"}', values: 0x9 1x5 0x80}
      - {series: 'broker_source_staleness_seconds{source="s"}', values: 10x90}
      - {series: 'broker_source_listing_seconds{source="s"}', values: 20x9 90x5 20x80}
      - {series: 'broker_source_deletion_check_lag_seconds{source="s"}', values: 0x9 70 130 0x80}
      - {series: 'broker_compute_quota_errors_total{project="p", region="r"}', values: 0x9 5x80}
      - {series: 'broker_compute_budget_used_ratio{project="p", region="r"}', values: 1x9 0.5x80}
      - {series: 'broker_creation_to_approval_seconds{source="s", quantile="0.5"}', values: 80x90}
      - {series: 'broker_creation_to_approval_seconds{source="s", quantile="0.99"}', values: 900x90}
      - {series: 'broker_held_keys{source="s"}', values: 1x30 0x60}
      - {series: 'broker_held_key_reasons{source="s", reason="id_taken"}', values: 1x30 0x60}
      - {series: 'broker_open_waits{instance="a"}', values: 5000x90}
      - {series: 'broker_master_silence_seconds{master="m"}', values: 30x90}
      - {series: 'broker_master_lag_keys{master="m"}', values: 2x45 0x45}
      - {series: 'broker_master_revision{master="m"}', values: 0+10x45 450x45}
      - {series: 'broker_master_problem{master="m"}', values: 0x90}
      - {series: 'broker_master_conflicts{master="m"}', values: 0x90}
      - {series: 'broker_master_outdated{master="m"}', values: 1x30 0x60}
      - {series: 'broker_minions_not_joined{source="s"}', values: 0x9 1 1 0x80}
      - {series: 'broker_minions_highstate_failed{source="s"}', values: 0x9 1 1 0x80}
      - {series: 'broker_webhook_lag_seconds{webhook="w"}', values: 0+60x90}
      - {series: 'broker_webhook_state{webhook="w", state="paused"}', values: 1x90}
      - {series: 'broker_webhook_state{webhook="w", state="enabled"}', values: 0x90}
      - {series: 'broker_webhook_state{webhook="w", state="disabled"}', values: 0x90}
    promql_expr_test:
      - expr: last_over_time(ALERTS{alertstate="firing"}[2h])
        eval_time: 90m
        exp_samples: []

  - name: nothing is scraped
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {labels: '{alertname="BrokerDown"}', value: 1}

  - name: every lasting fault fires once, though two replicas report it
    interval: 1m
    input_series:
      - {series: 'up{job="bootstrap-broker", instance="a"}', values: 1x90}
      - {series: 'up{job="bootstrap-broker", instance="c"}', values: 0x90}
      - {series: 'broker_source_health{source="f", health="failing", instance="a"}', values: 1x90}
      - {series: 'broker_source_health{source="f", health="failing", instance="b"}', values: 1x90}
      - {series: 'broker_source_health{source="d", health="degraded"}', values: 1x90}
      - {series: 'broker_source_listing_seconds{source="slow"}', values: 70x90}
      - {series: 'broker_source_deletion_check_lag_seconds{source="late"}', values: 0+60x90}
      - {series: 'broker_source_staleness_seconds{source="f"}', values: 0+60x90}
      - {series: 'broker_source_staleness_seconds{source="s"}', values: 0+60x90}
      - {series: 'broker_compute_quota_errors_total{project="p", region="r"}', values: 0+1x90}
      - {series: 'broker_compute_budget_used_ratio{project="p", region="r"}', values: 1x90}
      - {series: 'broker_creation_to_approval_seconds{source="s", quantile="0.5"}', values: 700x90}
      - {series: 'broker_held_keys{source="s", instance="a"}', values: 1x90}
      - {series: 'broker_held_keys{source="s", instance="b"}', values: 1x90}
      - {series: 'broker_held_key_reasons{source="s", reason="key_changed"}', values: 1x90}
      - {series: 'broker_changed_host_keys{source="s"}', values: 1x90}
      - {series: 'broker_open_waits{instance="a"}', values: 9000x90}
      - {series: 'broker_master_silence_seconds{master="silent"}', values: 0+60x90}
      - {series: 'broker_master_lag_keys{master="silent"}', values: 3x90}
      - {series: 'broker_master_revision{master="silent"}', values: 7x90}
      - {series: 'broker_master_silence_seconds{master="stuck"}', values: 10x90}
      - {series: 'broker_master_lag_keys{master="stuck"}', values: 3x90}
      - {series: 'broker_master_revision{master="stuck"}', values: 7x90}
      - {series: 'broker_master_problem{master="broken"}', values: 1x90}
      - {series: 'broker_master_conflicts{master="m"}', values: 2x90}
      - {series: 'broker_master_outdated{master="m"}', values: 1x90}
      - {series: 'broker_minions_not_joined{source="s"}', values: 1x90}
      - {series: 'broker_minions_highstate_failed{source="s"}', values: 1x90}
      - {series: 'broker_webhook_lag_seconds{webhook="slow"}', values: 0+60x90}
      - {series: 'broker_webhook_state{webhook="slow", state="enabled"}', values: 1x90}
      - {series: 'broker_webhook_degraded{webhook="lost"}', values: 1x90}
      - {series: 'broker_webhook_state{webhook="gone", state="disabled"}', values: 1x90}
    promql_expr_test:
      - expr: count by (alertname, source, master, webhook) (ALERTS{alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - {labels: '{alertname="BrokerDown"}', value: 1}
          - {labels: '{alertname="BrokerSourceFailing", source="f"}', value: 1}
          - {labels: '{alertname="BrokerSourceStale", source="s"}', value: 1}
          - {labels: '{alertname="BrokerListingsSlow", source="slow"}', value: 1}
          - {labels: '{alertname="BrokerDeletionChecksBehind", source="late"}', value: 1}
          - {labels: '{alertname="BrokerZoneUnreachable", source="d"}', value: 1}
          - {labels: '{alertname="BrokerQuotaErrors"}', value: 1}
          - {labels: '{alertname="BrokerBudgetSpent"}', value: 1}
          - {labels: '{alertname="BrokerApprovalsSlow", source="s"}', value: 1}
          - {labels: '{alertname="BrokerSuspectKey", source="s"}', value: 1}
          - {labels: '{alertname="BrokerHostKeysChanged", source="s"}', value: 1}
          - {labels: '{alertname="BrokerKeysHeld", source="s"}', value: 1}
          - {labels: '{alertname="BrokerWaitsNearLimit"}', value: 1}
          - {labels: '{alertname="BrokerMasterSilent", master="silent"}', value: 1}
          - {labels: '{alertname="BrokerMasterStuck", master="stuck"}', value: 1}
          - {labels: '{alertname="BrokerMasterStuck", master="broken"}', value: 1}
          - {labels: '{alertname="BrokerMasterConflicts", master="m"}', value: 1}
          - {labels: '{alertname="BrokerMasterOutdated", master="m"}', value: 1}
          - {labels: '{alertname="BrokerMinionsNotJoined", source="s"}', value: 1}
          - {labels: '{alertname="BrokerHighstateFailing", source="s"}', value: 1}
          - {labels: '{alertname="BrokerWebhookBehind", webhook="slow"}', value: 1}
          - {labels: '{alertname="BrokerWebhookDegraded", webhook="lost"}', value: 1}
          - {labels: '{alertname="BrokerWebhookDisabled", webhook="gone"}', value: 1}
