# The virtual IPs. They move together. Required, unless there are Services or a local proxy.
# Each may have a prefix and a link, as in 203.0.113.2/29%eth1.
vips: []
# In place of vips, a host name under which to lease the VIP by DHCP.
dhcp: ""

# Run on the control-plane nodes, and follow each one's API server. Otherwise run on every node.
controlPlane: true

# On a control plane, spread connections to the VIP over the ready API servers.
balance: false

# The Lease to elect on, as NAMESPACE/NAME. On a control plane the default is kube-system/plndr-cp-lock.
# Elsewhere there is none, and the nodes elect on the link.
lease: ""

# The link for the VIPs. Without it, vipd chooses one on each node.
interface: ""

# A proxy to the API servers on each node. With no VIPs and `controlPlane: false`, it runs on every node.
localProxy:
  # Such as 127.0.0.1:7445. Without it there is no proxy.
  address: ""
  # Where to look for an API server first, such as the control plane's VIP.
  seeds: []
  # The directory on each node in which the servers are remembered, or none.
  cache: /var/lib/vipd

# Services of type LoadBalancer. With no VIPs and `controlPlane: false`, their addresses are spread over every node.
services:
  enabled: false
  # With VIPs on the control plane, add a DaemonSet that serves the Services on the other nodes.
  onWorkers: false
  # CIDRs and ranges, such as 192.0.2.64/27 or team-a=192.0.2.96-192.0.2.99, and named pools, such as
  # {name: edge, addresses: [192.0.2.128/28], auto-assign: false}.
  pools: []
  # A ConfigMap with more pools, as NAMESPACE/NAME. Edits to it apply at once. With no pools, vipd gives out no addresses.
  configMap: ""
  # Let Services with the annotation vipd/egress be the source address of their pods' outgoing connections.
  egress: false
  # The values of loadBalancerClass to serve. The default is [none, vipd], where none is a Service with no class.
  classes: []
  # As NAMESPACE/NAME. The default is kube-system/vipd-services. Give each installation in a cluster its own.
  lease: ""

# Announce the VIPs and the Services to routers, and not on the link.
bgp:
  # The nodes' AS number.
  as: ""
  # Routers as ADDRESS:AS, such as 192.0.2.1:65001.
  peers: []
  # A Secret in the release's namespace, and its entry that is the TCP MD5 password.
  passwordSecret: ""
  passwordKey: password
  bfd: false

# A directory on each node, such as /var/lib/vipd, by which `vipd drain` outlasts a pod. Without it, none is mounted,
# except that dhcp saves its lease in /var/lib/vipd.
stateDir: ""

# More flags of `vipd run`, such as --metrics-address=:2112.
extraArgs: []
# More variables, as in a pod, such as {name: VIPD_LOG_LEVEL, value: debug}.
env: []

# A Secret in the release's namespace whose entry `key` authenticates peers. To rotate the key, change that entry.
keySecret: ""

# A Secret in the release's namespace with WireGuard tunnels, each of which follows its address.
wireguardSecret: ""

openstack:
  # Reserve the VIPs in Neutron, and keep their allowed-address-pairs on each node's port.
  enabled: false
  # A Secret in the release's namespace, and its entry that is a clouds.yaml or a cloud.conf.
  secret: cloud-config
  key: cloud.conf
  # Its entry that holds the cloud's certificate authority, if that is private.
  caKey: ""
  # The entry of a clouds.yaml that has several.
  cloud: ""

image:
  repository: localhost/vipd
  # The default is the chart's appVersion.
  tag: ""
  # Such as sha256:0123... With it, the tag is only for people to read.
  digest: ""
  # A node must be able to start vipd while no registry can be reached.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# A CPU limit would stall the election, so there is none.
resources:
  requests:
    cpu: 25m
    memory: 32Mi

# The DaemonSet's. By default each new pod starts beside the old one, and takes its addresses over in place.
updateStrategy: {}
startupProbe:
  # A new pod replaces the old one only once it has shown that it can serve. Turn this off for one upgrade that
  # changes the VIP, the link, the nodes' AS or the first key on purpose.
  enabled: true

# These two need prometheus-operator. The labels are those by which your Prometheus selects them.
podMonitor:
  enabled: false
  # Each node serves its metrics on this port.
  port: 2112
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
grafanaDashboard:
  # A ConfigMap with the label grafana_dashboard, for Grafana's sidecar.
  enabled: false

priorityClassName: system-node-critical
nodeSelector: {}
# It narrows the choice of nodes that controlPlane makes.
affinity: {}
# Besides those that vipd needs.
tolerations: []
podLabels: {}
podAnnotations: {}
extraVolumes: []
extraVolumeMounts: []
