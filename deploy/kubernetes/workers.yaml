# The fast path, fused. It keeps nothing on disk. The autoscaler sets the number of replicas.
apiVersion: apps/v1
kind: Deployment
metadata: {name: fraudstream-worker}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: worker}
      containers:
        - name: worker
          image: fraudstream
          args: [run, aggregator, scorer, --metrics, "0.0.0.0:9100", --log-json]
          ports:
            - {name: metrics, containerPort: 9100}
          env:
            - {name: FRAUDSTREAM_SETTINGS, value: /etc/fraudstream/fraudstream.toml}
            - {name: FRAUDSTREAM_SECRETS, value: /run/secrets/fraudstream}
            - {name: NUMBA_CACHE_DIR, value: /tmp/numba}
          volumeMounts:
            - {name: settings, mountPath: /etc/fraudstream, readOnly: true}
            - {name: card-key, mountPath: /run/secrets/card-key, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/fraudstream, readOnly: true}
            - {name: scratch, mountPath: /tmp}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # No liveness probe: a role that waits for a server needs no restart, and one that hangs restarts itself.
          readinessProbe:
            httpGet: {path: /health, port: metrics}
            timeoutSeconds: 5
