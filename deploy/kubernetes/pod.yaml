# vipd manifest pod --vip 192.0.2.100 --control-plane
apiVersion: v1
kind: Pod
metadata:
  name: vipd
  namespace: kube-system
  labels:
    app.kubernetes.io/name: vipd
    app.kubernetes.io/component: static-pod
spec:
  # That of the class below, which a kubelet cannot look up by itself.
  priority: 2000001000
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
      volumeMounts:
        - {name: host-0, mountPath: /etc/kubernetes, readOnly: true}
        - {name: host-1, mountPath: /etc/kubernetes/pki, readOnly: true}
        - {name: host-2, mountPath: /etc/kubernetes/tmp, readOnly: true}
  volumes:
    - name: host-0
      hostPath: {path: /etc/kubernetes, type: DirectoryOrCreate}
    - name: host-1
      hostPath: {path: /etc/kubernetes/pki/.vipd-empty, type: DirectoryOrCreate}
    - name: host-2
      hostPath: {path: /etc/kubernetes/tmp/.vipd-empty, type: DirectoryOrCreate}
