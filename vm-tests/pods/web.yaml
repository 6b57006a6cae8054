# Only the worker takes it, since the controllers are tainted.
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 1
      containers: [{name: web, image: "localhost/busybox:1", args: [httpd, -f]}]
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {selector: {app: web}, clusterIP: 10.3.0.80, ports: [{port: 80}]}
---
# It comes straight back to a cordoned node, which must not hold up a drain.
apiVersion: apps/v1
kind: Deployment
metadata: {name: stubborn}
spec:
  selector: {matchLabels: {app: stubborn}}
  template:
    metadata: {labels: {app: stubborn}}
    spec:
      terminationGracePeriodSeconds: 1
      nodeSelector: {role: worker}
      tolerations: [{operator: Exists}]
      containers: [{name: stubborn, image: "localhost/busybox:1", args: [httpd, -f]}]
