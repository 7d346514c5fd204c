apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo-worker
spec:
  replicas: 1
  selector:
    matchLabels: {app: octavo-worker}
  template:
    metadata:
      labels: {app: octavo-worker}
    spec:
      containers:
        - name: octavo
          image: octavo:cpu
          args: [worker]
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 16Gi}
---
# Give it a replica, and a nodeSelector for one kind of GPU, which the target's name then stands for.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo-gpu-worker
spec:
  replicas: 0
  selector:
    matchLabels: {app: octavo-gpu-worker}
  template:
    metadata:
      labels: {app: octavo-gpu-worker}
    spec:
      containers:
        - name: octavo
          image: octavo:gpu
          args: [worker, --target, gpu]
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1}
