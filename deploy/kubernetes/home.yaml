# The retrainer and the console share the home folder, so they share a pod. Decisions go on without them.
apiVersion: apps/v1
kind: Deployment
metadata: {name: fraudstream-home}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: home}
  template:
    metadata:
      labels: {app.kubernetes.io/component: home}
    spec:
      volumes:
        - {name: home, persistentVolumeClaim: {claimName: fraudstream-home}}
      containers:
        - name: retrainer
          image: fraudstream
          args: [run, retrainer, --metrics, "0.0.0.0:9100", --log-json]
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
            - {name: home, mountPath: /data}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: console
          image: fraudstream
          args: [run, console, --metrics, "0.0.0.0:9101", --log-json]
          ports:
            - {name: http, containerPort: 8700}
            - {name: metrics-console, containerPort: 9101}
          env:
            # The ranges that pods' addresses come from. Of those pods, network.yaml lets only the ingress in.
            - {name: FORWARDED_ALLOW_IPS, value: "10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,100.64.0.0/10,fc00::/7"}
            - {name: FRAUDSTREAM_SETTINGS, value: /etc/fraudstream/fraudstream.toml}
            - {name: FRAUDSTREAM_SECRETS, value: /run/secrets/fraudstream}
            - {name: NUMBA_CACHE_DIR, value: /tmp/numba}
          volumeMounts:
            - {name: settings, mountPath: /etc/fraudstream, readOnly: true}
            - {name: card-key, mountPath: /run/secrets/card-key, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/fraudstream, readOnly: true}
            - {name: scratch, mountPath: /tmp}
            - {name: home, mountPath: /data}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: fraudstream-home}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
---
# Plain HTTP, inside the cluster only. Put an ingress with TLS before it.
apiVersion: v1
kind: Service
metadata: {name: fraudstream-console}
spec:
  selector: {app.kubernetes.io/component: home}
  ports:
    - {name: http, port: 8700, targetPort: http}
