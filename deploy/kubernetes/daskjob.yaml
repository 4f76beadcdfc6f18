# One run. The operator starts the cluster and the runner, and removes the cluster when the runner ends.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: distglm
spec:
  job:
    spec:
      restartPolicy: Never
      securityContext: &user
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: runner
          image: &image registry.example.org/distglm:0.1.0
          args: [distglm, run, /jobs/daskjob.toml]
          envFrom: &credentials
            - secretRef: {name: distglm-s3}
          resources:
            requests: {cpu: "1", memory: 8Gi}
          volumeMounts:
            - {name: jobs, mountPath: /jobs, readOnly: true}
            - &scratch-mount {name: scratch, mountPath: /scratch}
      volumes:
        - name: jobs
          configMap: {name: distglm-jobs}
        - &scratch
          name: scratch
          persistentVolumeClaim: {claimName: distglm-scratch}
  cluster:
    spec:
      worker:
        replicas: 8
        spec:
          securityContext: *user
          containers:
            - name: worker
              image: *image
              args:
                - dask
                - worker
                - --name=$(DASK_WORKER_NAME)
                - --nthreads=2
                - --memory-limit=8GiB
                - --no-dashboard
                - --dashboard-address=127.0.0.1:0
              envFrom: *credentials
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              volumeMounts: [*scratch-mount]
          volumes: [*scratch]
      scheduler:
        spec:
          securityContext: *user
          containers:
            - name: scheduler
              image: *image
              args: [dask, scheduler, --no-dashboard]
              # The operator must reach the HTTP port, so that serves nothing but a health check.
              env:
                - {name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES, value: '["distributed.http.health"]'}
              envFrom: *credentials
              resources:
                requests: {cpu: "1", memory: 2Gi}
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
                - {name: http-dashboard, containerPort: 8787, protocol: TCP}
              readinessProbe:
                httpGet: {port: http-dashboard, path: /health}
              volumeMounts: [*scratch-mount]
          volumes: [*scratch]
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: distglm
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
            - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
