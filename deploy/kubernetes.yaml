# A server that starts only once its kernels are fetched and verified. docs/guides/containers.md lists what to fill in.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  selector:
    matchLabels: {app: server}
  template:
    metadata:
      labels: {app: server}
    spec:
      serviceAccountName: kernel-reader
      securityContext:
        fsGroup: 65532
      volumes:
        - name: kernels
          emptyDir: {}
        - name: keys
          configMap: {name: kernel-keys}
      initContainers:
        - name: fetch-kernels
          image: build-farm-deploy
          args: [serving, --from, "s3://kernels/releases", --target, gfx942]
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: kernels, mountPath: /artifacts}
            - {name: keys, mountPath: /etc/build-farm/keys, readOnly: true}
      containers:
        - name: server
          image: my-server
          command: [build-farm, run, serving, --, python, serve.py]
          env:
            - {name: BUILD_FARM_STORE, value: /artifacts}
            - {name: BUILD_FARM_TRUSTED_KEYS, value: /etc/build-farm/keys}
          resources:
            limits: {amd.com/gpu: 1}
          volumeMounts:
            - {name: kernels, mountPath: /artifacts, readOnly: true}
            - {name: keys, mountPath: /etc/build-farm/keys, readOnly: true}
