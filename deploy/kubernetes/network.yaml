# The console believes the X-Forwarded-For of whoever reaches it, so only the namespaces with this label may:
#   kubectl label namespace YOUR-INGRESS-CONTROLLER fraudstream-console=allowed
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: fraudstream-console}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: home}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {fraudstream-console: allowed}
      ports: [{port: 8700}]
    - ports: [{port: 9100}, {port: 9101}]
