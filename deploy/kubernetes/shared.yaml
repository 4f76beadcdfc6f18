# What both the DaskJob and the CronJob need.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: distglm-scratch
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
---
# A Dask scheduler or worker runs the code of whoever reaches it, so admit only distglm's own pods and
# the operator. The cluster's network plugin must enforce policies.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: distglm
spec:
  podSelector:
    matchExpressions:
      - {key: dask.org/cluster-name, operator: Exists}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: dask.org/cluster-name, operator: Exists}
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: distglm
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: dask-operator
