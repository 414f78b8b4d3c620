# For prometheus-adapter, which gives each worker's lag to the HorizontalPodAutoscaler.
rules:
  - seriesQuery: fraudstream_lag_records{namespace!="",pod!=""}
    resources:
      overrides:
        namespace: {resource: namespace}
        pod: {resource: pod}
    metricsQuery: sum by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
