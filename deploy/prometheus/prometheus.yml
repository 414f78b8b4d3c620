# For a Prometheus in the cluster. Copy the job and the rule file into your own configuration.
global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: fraudstream
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [fraudstream]}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: "metrics.*", action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
