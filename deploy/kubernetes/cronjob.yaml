# A run every night. It asks the operator for workers only if the job or its data have changed.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: distglm-nightly
spec:
  schedule: "30 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 21600
  jobTemplate:
    spec:
      activeDeadlineSeconds: 82800
      backoffLimit: 3  # each attempt resumes from the last one's finished work
      podFailurePolicy:
        rules:
          - action: FailJob  # a refused job would only be refused again
            onExitCodes: {operator: In, values: [2]}
      template:
        metadata:
          labels:
            app.kubernetes.io/name: distglm
        spec:
          restartPolicy: Never
          serviceAccountName: distglm
          terminationGracePeriodSeconds: 120
          securityContext:
            runAsNonRoot: true
            fsGroup: 1000
          containers:
            - name: driver
              image: registry.example.org/distglm:0.1.0
              args: [distglm, run, /jobs/nightly.toml]
              envFrom:
                - secretRef: {name: distglm-s3}
              resources:
                requests: {cpu: "1", memory: 8Gi}
              volumeMounts:
                - {name: jobs, mountPath: /jobs, readOnly: true}
                - {name: scratch, mountPath: /scratch}
          volumes:
            - name: jobs
              configMap: {name: distglm-jobs}
            - name: scratch
              persistentVolumeClaim: {claimName: distglm-scratch}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: distglm
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: distglm
rules:
  - apiGroups: [kubernetes.dask.org]
    resources: [daskclusters]
    verbs: [create, delete, get, list]
  - apiGroups: [kubernetes.dask.org]
    resources: [daskworkergroups]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [pods, pods/log, services]
    verbs: [get, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: distglm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: distglm}
subjects:
  - {kind: ServiceAccount, name: distglm}
