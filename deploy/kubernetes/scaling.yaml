apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: fraudstream-worker}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: fraudstream-worker}
  minReplicas: 2
  # The partitions of the transactions topic. More workers would stand idle.
  maxReplicas: 6
  metrics:
    - type: Pods
      pods:
        metric: {name: fraudstream_lag_records}
        # One full batch for each worker.
        target: {type: AverageValue, averageValue: "20000"}
  # Each change moves partitions, and lag is near 0 whenever the workers keep up. So workers leave slowly.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 1800
      policies: [{type: Pods, value: 1, periodSeconds: 900}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: fraudstream-worker}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
