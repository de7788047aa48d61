# Prometheus alert rules for metadata-proxy. docs/install.md shows how to load them.
#
# A `critical` alert means that a node's guests are failing, or are about to. A `warning` can wait
# for working hours. No rule looks at drops, at guests' HTTP statuses or at single failing networks,
# because one guest or tenant can cause those.
groups:
  - name: metadata-proxy
    rules:
      - alert: MetadataProxyDown
        expr: up{job="metadata-proxy"} == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape metadata-proxy on {{ $labels.instance }}.
          runbook_url: docs/troubleshooting.md#metadataproxydown

      - alert: MetadataProxyPeerDown
        expr: metadata_proxy_peer_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot use its peer {{ $labels.peer }}."
          runbook_url: docs/troubleshooting.md#metadataproxypeerdown

      - alert: MetadataProxyNotReady
        expr: metadata_proxy_ready == 0 unless on (job, instance) metadata_proxy_peer_up == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is not ready, although no peer is known to be down."
          runbook_url: docs/troubleshooting.md#metadataproxynotready

      # 75 is Neutron's default agent_down_time. Raise it to 2.5 times report_interval if that is
      # above 30, and remove this rule if it is 0.
      - alert: MetadataProxyHeartbeatsLate
        expr: |
          metadata_proxy_heartbeat_age_seconds > 75
          unless on (job, instance) metadata_proxy_peer_up{peer=~"broker|neutron|southbound"} == 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: Neutron accepts no {{ $labels.service }} heartbeat from {{ $labels.instance }}.
          runbook_url: docs/troubleshooting.md#metadataproxyheartbeatslate

      # 1800 is six times the default host_sync_interval. Only host mode and Calico mode read
      # their ports periodically.
      - alert: MetadataProxySyncStale
        expr: |
          metadata_proxy_last_sync_age_seconds > 1800
          and on (job, instance) metadata_proxy_build_info{mode=~"host|calico"}
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} serves its guests from an old copy of Neutron's data."
          runbook_url: docs/troubleshooting.md#metadataproxysyncstale

      - alert: MetadataProxyLookupsSlow
        expr: histogram_quantile(0.5, rate(metadata_proxy_lookup_seconds_bucket[10m])) > 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Most metadata requests on {{ $labels.instance }} wait over 1 s for their port.
          runbook_url: docs/troubleshooting.md#metadataproxylookupsslow

      - alert: MetadataProxyPortsSlow
        expr: histogram_quantile(0.5, rate(metadata_proxy_dhcp_served_seconds_bucket[10m])) > 5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Most new ports on {{ $labels.instance }} wait over 5 s for DHCP to serve them.
          runbook_url: docs/troubleshooting.md#metadataproxyportsslow

      - alert: MetadataProxyUnmatchedTaps
        expr: metadata_proxy_host_unmatched_taps > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has taps that match no port."
          runbook_url: docs/troubleshooting.md#metadataproxyunmatchedtaps

      # The gauge is also 1 during each normal save, so the rule needs it to stay 1.
      - alert: MetadataProxyStateUnsaved
        expr: metadata_proxy_host_state_unsaved == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot save its guests' state to disk."
          runbook_url: docs/troubleshooting.md#metadataproxystateunsaved

      # increase() extrapolates, so 2.5 separates two deaths from three.
      - alert: MetadataProxyProcessesDying
        expr: increase(metadata_proxy_respawns_total[15m]) > 2.5
        labels:
          severity: warning
        annotations:
          summary: The {{ $labels.role }} processes on {{ $labels.instance }} keep dying.
          runbook_url: docs/troubleshooting.md#metadataproxyprocessesdying

      - alert: MetadataProxyReloadRefused
        expr: increase(metadata_proxy_config_reloads_total{result="refused"}[1h]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has refused a new config within the last hour."
          runbook_url: docs/troubleshooting.md#metadataproxyreloadrefused

      - alert: MetadataProxyLogLinesDropped
        expr: rate(metadata_proxy_log_lines_dropped_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps losing log lines."
          runbook_url: docs/troubleshooting.md#metadataproxyloglinesdropped
