# vipd manifest daemonset --vip 192.0.2.100 --control-plane
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vipd
  namespace: kube-system
  labels:
    app.kubernetes.io/name: vipd
    app.kubernetes.io/instance: vipd
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vipd
      app.kubernetes.io/instance: vipd
  # A new pod waits beside the old one, and is handed the VIP in place.
  minReadySeconds: 5
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: vipd
        app.kubernetes.io/instance: vipd
    spec:
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: node-role.kubernetes.io/control-plane, operator: Exists}]
      # A node has taints until its CNI and cloud provider run, and those may need the VIP.
      tolerations:
        - operator: Exists
      serviceAccountName: vipd
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      priorityClassName: system-node-critical
      containers:
        - name: vipd
          image: "localhost/vipd:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - run
            - --vip=192.0.2.100
            - --control-plane
          env:
            - name: VIPD_NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 25m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [NET_ADMIN, NET_RAW]}
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
          # A new pod replaces the old one only once it has shown that it can serve.
          startupProbe:
            exec: {command: [/vipd, ready]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 1000000
