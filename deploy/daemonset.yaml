apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: memprof-agent
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: memprof-agent}
  template:
    metadata:
      labels: {app.kubernetes.io/name: memprof-agent}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9477"}
    spec:
      # The agent needs the host PID namespace to see the jobs and to match NVML's PIDs.
      hostPID: true
      # k3s and the GPU Operator from 25.10 give NVML only to a pod of this class. Remove the line
      # if `kubectl get runtimeclass nvidia` finds none.
      runtimeClassName: nvidia
      automountServiceAccountToken: false
      nodeSelector: {nvidia.com/gpu.present: "true"}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: agent
          # Build this image from deploy/Dockerfile, and push it where the nodes can pull it.
          image: memprof:0.1.0
          args: [agent, --listen, "0.0.0.0:9477", --dir, /var/lib/memprof]
          env:
            # These make the NVIDIA container runtime mount NVML without claiming a GPU.
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
          ports:
            - {name: metrics, containerPort: 9477}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: 20m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            # The default AppArmor profile forbids reading other containers' processes.
            appArmorProfile: {type: Unconfined}
            # docs/clusters.md explains why each capability is needed.
            capabilities:
              drop: [ALL]
              add: [SYS_ADMIN, SYS_PTRACE, DAC_READ_SEARCH, SYSLOG, SETUID, SETGID]
          volumeMounts:
            - {name: state, mountPath: /var/lib/memprof}
            # The names of these symlinks give each container's namespace and pod. The logs that
            # they lead to are not mounted.
            - {name: container-names, mountPath: /var/log/containers, readOnly: true}
            # The other pods' memory limits, for the post-mortem of an OOM kill.
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
      volumes:
        - name: state
          hostPath: {path: /var/lib/memprof, type: DirectoryOrCreate}
        - name: container-names
          hostPath: {path: /var/log/containers, type: Directory}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
