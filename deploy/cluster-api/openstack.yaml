# A cluster on OpenStack with no Octavia, for `clusterctl generate cluster --from`.
# docs/guides/openstack.md explains the variables.
apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: ${CLUSTER_NAME}
spec:
  clusterNetwork:
    pods:
      cidrBlocks: [192.168.0.0/16]
  infrastructureRef:
    apiGroup: infrastructure.cluster.x-k8s.io
    kind: OpenStackCluster
    name: ${CLUSTER_NAME}
  controlPlaneRef:
    apiGroup: controlplane.cluster.x-k8s.io
    kind: KubeadmControlPlane
    name: ${CLUSTER_NAME}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: OpenStackCluster
metadata:
  name: ${CLUSTER_NAME}
spec:
  identityRef:
    name: ${CLUSTER_NAME}-cloud-config
    cloudName: ${OPENSTACK_CLOUD}
  network:
    id: ${OPENSTACK_NETWORK_ID}
  # The network has its router already.
  disableExternalNetwork: true
  # Or CAPO would move the endpoint from machine to machine itself.
  disableAPIServerFloatingIP: true
  controlPlaneEndpoint:
    host: ${ENDPOINT}
    port: 6443
  managedSecurityGroups:
    # For vipd's UDP port 7446, and for any CNI.
    allowAllInClusterTraffic: true
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: OpenStackMachineTemplate
metadata:
  name: ${CLUSTER_NAME}-control-plane-${KUBERNETES_VERSION}
spec:
  template:
    spec:
      flavor: ${OPENSTACK_FLAVOR}
      image:
        filter:
          name: ${OPENSTACK_IMAGE_NAME}
      ports:
        - network:
            id: ${OPENSTACK_NETWORK_ID}
          # A bare address. With /32, OVN does not let the VIP's port follow the holder.
          allowedAddressPairs:
            - ipAddress: ${VIP}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: ${CLUSTER_NAME}
spec:
  replicas: ${CONTROL_PLANE_MACHINE_COUNT}
  version: ${KUBERNETES_VERSION}
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: OpenStackMachineTemplate
        name: ${CLUSTER_NAME}-control-plane-${KUBERNETES_VERSION}
  kubeadmConfigSpec:
    clusterConfiguration:
      apiServer:
        certSANs:
          - ${VIP}
    initConfiguration:
      nodeRegistration:
        name: "{{ local_hostname }}"
        kubeletExtraArgs:
          - {name: provider-id, value: "openstack:///{{ instance_id }}"}
    joinConfiguration:
      nodeRegistration:
        name: "{{ local_hostname }}"
        kubeletExtraArgs:
          - {name: provider-id, value: "openstack:///{{ instance_id }}"}
    files:
      - path: /etc/kubernetes/manifests/vipd.yaml
        owner: root:root
        permissions: "0600"
        # What `vipd manifest pod --control-plane` prints.
        content: |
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
                image: "${VIPD_IMAGE}"
                imagePullPolicy: IfNotPresent
                args:
                  - run
                  - --vip=${VIP}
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
---
apiVersion: infrastructure.cluster.x-k8s.io/v1beta1
kind: OpenStackMachineTemplate
metadata:
  name: ${CLUSTER_NAME}-workers-${KUBERNETES_VERSION}
spec:
  template:
    spec:
      flavor: ${OPENSTACK_FLAVOR}
      image:
        filter:
          name: ${OPENSTACK_IMAGE_NAME}
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: ${CLUSTER_NAME}-workers
spec:
  template:
    spec:
      joinConfiguration:
        nodeRegistration:
          name: "{{ local_hostname }}"
          kubeletExtraArgs:
            - {name: provider-id, value: "openstack:///{{ instance_id }}"}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: ${CLUSTER_NAME}-workers
spec:
  clusterName: ${CLUSTER_NAME}
  replicas: ${WORKER_MACHINE_COUNT}
  selector:
    matchLabels:
      cluster.x-k8s.io/cluster-name: ${CLUSTER_NAME}
  template:
    metadata:
      labels:
        cluster.x-k8s.io/cluster-name: ${CLUSTER_NAME}
    spec:
      clusterName: ${CLUSTER_NAME}
      version: ${KUBERNETES_VERSION}
      bootstrap:
        configRef:
          apiGroup: bootstrap.cluster.x-k8s.io
          kind: KubeadmConfigTemplate
          name: ${CLUSTER_NAME}-workers
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: OpenStackMachineTemplate
        name: ${CLUSTER_NAME}-workers-${KUBERNETES_VERSION}
