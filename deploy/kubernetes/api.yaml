apiVersion: apps/v1
kind: Deployment
metadata:
  name: octavo-api
spec:
  replicas: 2
  selector:
    matchLabels: {app: octavo-api}
  template:
    metadata:
      labels: {app: octavo-api}
    spec:
      containers:
        - name: octavo
          image: octavo:cpu
          args: [serve, --host, 0.0.0.0, --port, "8000", --no-worker]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: octavo
spec:
  selector: {app: octavo-api}
  ports:
    - {name: http, port: 80, targetPort: http}
