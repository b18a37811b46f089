# Ratios, so that one threshold suits a quiet node and a busy one. The floors keep a handful of
# failures on an idle node from paging anyone.
groups:
  - name: dnsdrop
    rules:
      - alert: DnsLookupsFailing
        expr: |
          sum by (instance) (rate(dnsdrop_lookups_total{result="failed"}[5m]))
            / sum by (instance) (rate(dnsdrop_lookups_total[5m])) > 0.2
          and sum by (instance) (rate(dnsdrop_lookups_total{result="failed"}[5m])) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of DNS lookups fail on {{ $labels.instance }}"
          description: Run `dnsdrop report` on that node's captures for the cause and the fix.
      - alert: DnsResolverFailing
        expr: |
          sum by (resolver) (rate(dnsdrop_resolver_failures_total[5m]))
            / sum by (resolver) (rate(dnsdrop_resolver_queries_total[5m])) > 0.05
          and sum by (resolver) (rate(dnsdrop_resolver_failures_total[5m])) > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | humanizePercentage }} of queries to {{ $labels.resolver }} fail"
          description: Run `dnsdrop report` on all nodes' captures to see which nodes and why.
      - alert: DnsCauseRecurring
        # As a share of the node's lookups. On a node without any, as a share of one a second.
        expr: |
          sum by (instance, cause) (rate(dnsdrop_failures_total{cause!="name-not-found"}[5m]))
            / on (instance) group_left
          clamp_min(sum by (instance) (rate(dnsdrop_lookups_total[5m])), 1) > 0.05
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.cause }} keeps losing packets on {{ $labels.instance }}"
          description: "`dnsdrop explain {{ $labels.cause }}` says how to confirm and fix it."
      - alert: DnsResolverSlow
        expr: |
          histogram_quantile(0.95,
            sum by (resolver, le) (rate(dnsdrop_resolver_latency_seconds_bucket[5m]))) > 1
          and sum by (resolver) (rate(dnsdrop_resolver_latency_seconds_count[5m])) > 0.5
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over 5% of answers from {{ $labels.resolver }} take more than a second
          description: Look at that resolver's load and at its upstream servers.
      - alert: DnsdropLosingEvents
        expr: |
          sum by (instance) (rate(dnsdrop_events_lost_total[5m]))
            / sum by (instance) (rate(dnsdrop_events_seen_total[5m])) > 0.01
        for: 10m
        labels:
          severity: info
        annotations:
          summary: dnsdrop on {{ $labels.instance }} loses {{ $value | humanizePercentage }} of its events
          description: They are counted but have no records. Give it more CPU, or narrow its scope.
