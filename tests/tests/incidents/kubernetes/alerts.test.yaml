rule_files:
  - ../../../../deploy/chart/files/alerts.yaml
tests:
  - name: the same rate of failures matters on a small node, and not on a busy or idle one
    interval: 1m
    input_series:
      - {series: 'dnsdrop_lookups_total{instance="small",result="failed"}', values: 0+60x30}
      - {series: 'dnsdrop_lookups_total{instance="small",result="answered"}', values: 0+60x30}
      - {series: 'dnsdrop_failures_total{instance="small",cause="no-listener"}', values: 0+30x30}
      - {series: 'dnsdrop_failures_total{instance="small",cause="name-not-found"}', values: 0+30x30}
      - {series: 'dnsdrop_lookups_total{instance="busy",result="failed"}', values: 0+60x30}
      - {series: 'dnsdrop_lookups_total{instance="busy",result="answered"}', values: 0+60000x30}
      - {series: 'dnsdrop_failures_total{instance="busy",cause="no-listener"}', values: 0+60x30}
      - {series: 'dnsdrop_lookups_total{instance="idle",result="failed"}', values: 0+1x30}
      - {series: 'dnsdrop_failures_total{instance="idle",cause="no-listener"}', values: 0+1x30}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 25m
        exp_samples:
          - labels: ALERTS{alertname="DnsLookupsFailing",alertstate="firing",instance="small",severity="critical"}
            value: 1
          - labels: ALERTS{alertname="DnsCauseRecurring",alertstate="firing",cause="no-listener",instance="small",severity="warning"}
            value: 1
  - name: a failing resolver, a slow one and a tracer that falls behind
    interval: 1m
    input_series:
      - {series: 'dnsdrop_resolver_queries_total{resolver="failing"}', values: 0+600x30}
      - {series: 'dnsdrop_resolver_failures_total{resolver="failing"}', values: 0+60x30}
      - {series: 'dnsdrop_resolver_queries_total{resolver="slow"}', values: 0+600x30}
      - {series: 'dnsdrop_resolver_failures_total{resolver="slow"}', values: 0+6x30}
      - {series: 'dnsdrop_resolver_latency_seconds_bucket{resolver="slow",le="1"}', values: 0+500x30}
      - {series: 'dnsdrop_resolver_latency_seconds_bucket{resolver="slow",le="5"}', values: 0+600x30}
      - {series: 'dnsdrop_resolver_latency_seconds_bucket{resolver="slow",le="+Inf"}', values: 0+600x30}
      - {series: 'dnsdrop_resolver_latency_seconds_count{resolver="slow"}', values: 0+600x30}
      - {series: 'dnsdrop_events_seen_total{instance="a"}', values: 0+600x30}
      - {series: 'dnsdrop_events_lost_total{instance="a"}', values: 0+60x30}
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 25m
        exp_samples:
          - labels: ALERTS{alertname="DnsResolverFailing",alertstate="firing",resolver="failing",severity="warning"}
            value: 1
          - labels: ALERTS{alertname="DnsResolverSlow",alertstate="firing",resolver="slow",severity="warning"}
            value: 1
          - labels: ALERTS{alertname="DnsdropLosingEvents",alertstate="firing",instance="a",severity="info"}
            value: 1
