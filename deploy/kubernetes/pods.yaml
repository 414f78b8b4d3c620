# What the pods of every Deployment have in common.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # A Service's variables would begin with FRAUDSTREAM_, as settings do.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      volumes:
        - {name: settings, configMap: {name: fraudstream-settings}}
        - {name: card-key, secret: {secretName: fraudstream-card-key, defaultMode: 288}} # 0440
        - {name: secrets, secret: {secretName: fraudstream-secrets, defaultMode: 288, optional: true}}
        - {name: scratch, emptyDir: {}}
