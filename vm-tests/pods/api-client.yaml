# Pods that use the API through its Service, and log each request on their machine as `client` does.
# Like client-go, they read the CA only at their start, and the token again and again.
apiVersion: apps/v1
kind: Deployment
metadata: {name: api-client}
spec:
  replicas: 2
  selector: {matchLabels: {app: api-client}}
  template:
    metadata: {labels: {app: api-client}}
    spec:
      volumes: [{name: log, hostPath: {path: /var/log}}]
      containers:
        - name: client
          image: localhost/curl:1
          volumeMounts: [{name: log, mountPath: /log}]
          command: [busybox, sh, -c]
          args:
            - |
              trap exit TERM
              account=/var/run/secrets/kubernetes.io/serviceaccount
              busybox cp $account/ca.crt /dev/shm
              while busybox sleep 0.5; do
                if error=$(curl -fsSm 20 -o /dev/null --cacert /dev/shm/ca.crt https://10.3.0.1/api \
                  -H "Authorization: Bearer $(busybox cat $account/token)" 2>&1)
                then echo served; else echo "failed at $(busybox date +%T): $error"; fi >>/log/pod-client.log
              done
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: api-client}
spec: {minAvailable: 2, selector: {matchLabels: {app: api-client}}}
---
apiVersion: v1
kind: Secret
metadata: {name: lasting-token, annotations: {kubernetes.io/service-account.name: default}}
type: kubernetes.io/service-account-token
