# Prometheus alert rules, for a scrape job called bootstrap-broker. See docs/monitoring.md.
# Replicas report the same figures, so `without (instance)` merges their alerts into one.
groups:
  - name: bootstrap-broker
    rules:
      - alert: BrokerDown
        expr: up{job="bootstrap-broker"} == 0 or absent(up{job="bootstrap-broker"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A broker or its database is down, or it refuses Prometheus's token.
          action: Check /readyz, the broker's log and the scrape's error.

      - alert: BrokerSourceFailing
        expr: max without (instance, health) (broker_source_health{health="failing"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Calls to Compute fail for {{ $labels.source }}.
          action: /v1/sources names the fault and how to fix it.

      - alert: BrokerSourceStale
        expr: >-
          max without (instance) (broker_source_staleness_seconds) > 300
          unless max without (instance, health) (broker_source_health{health="failing"}) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.source }} is not being listed, so new VMs go unseen."
          action: Check `polled_by` in /v1/sources, and that replica's log.

      - alert: BrokerListingsSlow
        expr: max without (instance) (broker_source_listing_seconds) > 60
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Listing {{ $labels.source }} takes over a minute, so changes are seen late.
          action: Raise compute.calls_per_minute if the region global spends it, or label fewer VMs.

      - alert: BrokerDeletionChecksBehind
        expr: max without (instance) (broker_source_deletion_check_lag_seconds) > 60
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Deleted VMs of {{ $labels.source }} may still have approved keys.
          action: Look in /v1/sources for a fault or a spent budget.

      - alert: BrokerZoneUnreachable
        expr: max without (instance, health) (broker_source_health{health="degraded"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some zones or serial ports of {{ $labels.source }} can't be read.
          action: Run `broker sources` to see which. No key there is revoked meanwhile.

      - alert: BrokerQuotaErrors
        expr: max without (instance) (increase(broker_compute_quota_errors_total[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.project }} keeps running out of quota in {{ $labels.region }}."
          action: Lower compute.calls_per_minute, or ask Google for more quota.

      - alert: BrokerBudgetSpent
        expr: max without (instance) (broker_compute_budget_used_ratio) > 0.95
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.project }} spends its whole budget in {{ $labels.region }}."
          action: Raise compute.calls_per_minute, or new VMs will queue.

      - alert: BrokerApprovalsSlow
        expr: >-
          max without (instance, quantile) (broker_creation_to_approval_seconds{quantile="0.5"})
          > 600
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most new VMs of {{ $labels.source }} take over 10 minutes to be approved.
          action: Check how long they take to publish a key, and whether the call budget is used up.

      - alert: BrokerSuspectKey
        expr: >-
          max without (instance)
          (broker_held_key_reasons{reason=~"key_changed|duplicate_key|banned|other_source"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A key of {{ $labels.source }} is held as {{ $labels.reason }}.
          action: Find out from `broker why` whether it is genuine before you approve it.

      - alert: BrokerHostKeysChanged
        expr: max without (instance) (broker_changed_host_keys) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A VM of {{ $labels.source }} has published other SSH host keys.
          action: Compare them with those on its disk before `broker host-keys accept`.

      - alert: BrokerKeysHeld
        expr: max without (instance) (broker_held_keys) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: Keys of {{ $labels.source }} have waited an hour for an operator.
          action: Approve or reject them, on the dashboard or with `broker keys`.

      - alert: BrokerWaitsNearLimit
        expr: broker_open_waits > 8000
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is near its limit of 10,000 open waits."
          action: Wait for fleets in place of single VMs, or add a replica.

      - alert: BrokerMasterSilent
        expr: min without (instance) (broker_master_silence_seconds) > 90
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The master {{ $labels.master }} has stopped reporting.
          action: Check its log. If it was retired, DELETE /v1/masters/{{ $labels.master }}.

      - alert: BrokerMasterStuck
        expr: >-
          max without (instance) (broker_master_problem) == 1
          or (
            max without (instance) (broker_master_lag_keys) > 0
            and max without (instance) (changes(broker_master_revision[5m])) == 0
            and min without (instance) (broker_master_silence_seconds) <= 90
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The master {{ $labels.master }} is not applying keys.
          action: /v1/masters and the master's log say why.

      - alert: BrokerMasterConflicts
        expr: max without (instance) (broker_master_conflicts) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The master {{ $labels.master }} won't install some approved keys.
          action: /v1/masters lists them, each with its fix.

      - alert: BrokerMasterOutdated
        expr: max without (instance) (broker_master_outdated) == 1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: The engine of the master {{ $labels.master }} is older than the broker's.
          action: Install it again with `broker salt install`, and restart the master.

      - alert: BrokerMinionsNotJoined
        expr: max without (instance) (broker_minions_not_joined) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Minions of {{ $labels.source }} have an installed key, but have joined no master.
          action: Find them with `broker instances --stage not_joined`, and ask `broker why`.

      - alert: BrokerHighstateFailing
        expr: max without (instance) (broker_minions_highstate_failed) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The last highstate failed on VMs of {{ $labels.source }}.
          action: The events minion.highstate name the VMs and their failed states.

      - alert: BrokerWebhookBehind
        expr: >-
          max without (instance) (broker_webhook_lag_seconds) > 600
          and max without (instance, state) (broker_webhook_state{state="enabled"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The endpoint {{ $labels.webhook }} is over 10 minutes behind.
          action: Read /v1/webhooks/{{ $labels.webhook }}/attempts.

      - alert: BrokerWebhookDegraded
        expr: max without (instance) (broker_webhook_degraded) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The endpoint {{ $labels.webhook }} is filtered by a source that was removed.
          action: Choose its sources with `broker webhooks edit`, or delete it.

      - alert: BrokerWebhookDisabled
        expr: max without (instance, state) (broker_webhook_state{state="disabled"}) == 1
        labels: {severity: warning}
        annotations:
          summary: The endpoint {{ $labels.webhook }} is disabled.
          action: Fix its receiver and resume it before its events are pruned, or delete it.
